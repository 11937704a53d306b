"""Evaluates each expression on stdin under one side, `original` or `ours`, and writes what came of it as JSON."""

import enum
import inspect
import json
import logging
import os
import sys
import time
import warnings


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(f"the network was asked for: {arguments}", file=sys.stderr, flush=True)
        os._exit(3)


def described(value):
    """All that a program can see of a value. Dicts keep their order, since that is the order of a request."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name} = {value.value!r}"
    if isinstance(value, dict):
        return {"dict": [[key, described(item)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return {type(value).__name__: [described(item) for item in value]}
    if inspect.isclass(value) or not hasattr(value, "__dict__"):
        return repr(value).rpartition(".")[2] if inspect.isclass(value) else repr(value)
    facts = {name: described(item) for name, item in vars(value).items() if not name.startswith("_")}
    for method in TRANSLATIONS:
        if hasattr(value, method):
            facts[f"{method}()"] = outcome(getattr(value, method))
    return {type(value).__name__: facts}


TRANSLATIONS = (
    "_to_request_dict", "to_debugger_rule_config_dict", "to_profiler_rule_config_dict", "_to_json", "to_json",
    "to_json_string", "serialize",
)  # fmt: skip


def outcome(compute):
    try:
        return described(compute())
    except Exception as error:
        return {"error": type(error).__name__, "message": str(error)}


def signature(function):
    return [(each.name, each.kind.name, each.default) for each in inspect.signature(function).parameters.values()]


def prepared(rule, *jobs):
    for job in jobs:
        rule.prepare_actions(job)
    return rule


def changed(value, **attributes):
    vars(value).update(attributes)
    return value


def public(module):
    names = [name for name in dir(module) if not name.startswith("_") and name != "absolute_import"]
    return [name for name in names if not inspect.ismodule(getattr(module, name))]


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    sys.addaudithook(refuse_the_network)
    logging.disable()
    warnings.simplefilter("ignore")
    if sys.argv[1] == "ours":
        import stepscope

        stepscope.compat.install()
    import sagemaker
    from sagemaker import debugger
    from sagemaker.debugger import metrics_config, profiler_constants, utils

    assert ("stepscope" in sagemaker.__name__) == (sys.argv[1] == "ours")
    time.time = lambda: 1_700_000_000.125
    names = {**vars(metrics_config), **vars(utils), **vars(debugger), **globals(), "rc": debugger.rule_configs}
    names["constants"] = profiler_constants
    answers = {text: outcome(lambda text=text: eval(text, names)) for text in json.load(sys.stdin)}
    with open(sys.argv[2], "w") as file:
        json.dump(answers, file)
