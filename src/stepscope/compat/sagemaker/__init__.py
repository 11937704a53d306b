"""The names of the SageMaker Python SDK, version 2, translated onto local jobs.

A training script or an endpoint may import this under another interpreter, so each part is loaded when it is used.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__version__ = "2.257.6"  # The release whose behaviour this follows. Programs compare it.

_HOMES = {
    "Predictor": "predictor",
    "Model": "model",
    "Session": "session",
    "TrainingInput": "inputs",
    "get_execution_role": "session",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}") is not None:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"stepscope stands in for sagemaker here, and lacks {name!r}. See its docs/migrating.md.")
