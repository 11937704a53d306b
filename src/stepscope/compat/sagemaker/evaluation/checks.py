"""What is refused before a job starts. No code of the user's runs here."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from stepscope.compat.sagemaker.evaluation.actions import parse_actions
from stepscope.compat.sagemaker.evaluation.circumstances import Circumstances
from stepscope.compat.sagemaker.evaluation.configuration import KINDS, Configuration, configurations
from stepscope.compat.sagemaker.evaluation.other_trials import trial_of
from stepscope.format.errors import StepscopeError, reason, unknown_name
from stepscope.jobs import storage

MOST_RULES = 20
_LONGEST_NAME_BYTES = 200  # It names a folder.


def check_rules(request: Mapping[str, Any]) -> None:
    for kind, word in zip(KINDS, ("debugger", "profiler")):
        if (count := len(request.get(kind) or ())) > MOST_RULES:
            raise StepscopeError(f"the job has {count} {word} rules, but at most {MOST_RULES} can run. Remove some.")
    job, names = Circumstances.of(request), set()
    for configuration in configurations(request):
        _check_name(name := configuration.name)
        if name in names:
            raise StepscopeError(f"two rules are called {name!r}. Give one another name, with name=.")
        names.add(name)
        try:
            parse_actions(configuration.action_json)
            if configuration.source is None:
                configuration.built_in(job)
            else:
                _check_custom(configuration, configuration.source)
        except StepscopeError as error:
            raise StepscopeError(f"cannot use the rule {name}: {error}") from None


def _check_name(name: object) -> None:
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME_BYTES
    if not is_text or "/" in str(name) or name in (".", ".."):
        raise StepscopeError(f"{name!r} cannot name a rule. Use up to {_LONGEST_NAME_BYTES} letters, with no slash.")


def _check_custom(configuration: Configuration, source: str) -> None:
    try:
        tree = ast.parse(storage.read(source), source)
    except SyntaxError as error:
        raise StepscopeError(f"{source} does not parse at line {error.lineno} ({error.msg}). Correct it.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise StepscopeError(f"cannot read {source} ({reason(error)}). The source must be one .py file.") from None
    classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    if configuration.rule not in classes:
        raise unknown_name(f"class in {source}:", configuration.rule, classes)
    for node in classes[configuration.rule].body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            _check_arguments(configuration, node.args)
    for other in configuration.other_trials:
        trial_of(other)


def _check_arguments(configuration: Configuration, arguments: ast.arguments) -> None:
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    known = {*positional[2:], *(argument.arg for argument in arguments.kwonlyargs)}  # After self and the trial.
    given = [*configuration.parameters, *["other_trials"] * bool(configuration.other_trials)]
    for name in given:
        if name not in known and arguments.kwarg is None:
            raise unknown_name(f"parameter of {configuration.rule}:", name, known - {"action_str"})
    for name in positional[2 : len(positional) - len(arguments.defaults)]:
        if name not in (*given, "action_str"):
            raise StepscopeError(f"{configuration.rule} needs the parameter {name!r}. Add it to rule_parameters.")
