"""Attaches stepscope to each Python process under `stepscope run`, which puts this folder on PYTHONPATH.

Any interpreter may load this file, so it must stay silent on those that are too old for the probe.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _attach():
    # type: () -> None
    from importlib.machinery import PathFinder

    # By path, because this interpreter may have another stepscope or none, and must not see our neighbours.
    spec = PathFinder.find_spec("stepscope", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
    if spec is None or spec.loader is None:
        return
    package = type(sys)("stepscope")
    vars(package).update(
        __spec__=spec,
        __loader__=spec.loader,
        __file__=spec.origin,
        __package__="stepscope",
        __path__=spec.submodule_search_locations,
    )
    sys.modules["stepscope"] = package
    spec.loader.exec_module(package)

    from stepscope import compat
    from stepscope.probe import startup

    compat._alias()
    if os.environ.get("TRAINING_JOB_NAME") and os.environ.get("STEPSCOPE_JOB"):
        from stepscope.compat import in_job

        in_job.attach()
    startup.attach()


def _run_the_users_own():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # The import that runs this file expects an entry.


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if sys.version_info[:2] >= (3, 9) and os.environ.get("STEPSCOPE_RUN"):
    try:
        _attach()
    except Exception as error:
        sys.stderr.write("stepscope: could not attach to this process (" + repr(error) + ").\n")
_run_the_users_own()
