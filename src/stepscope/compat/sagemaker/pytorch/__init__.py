"""PyTorch's estimator, model and predictor. An endpoint's worker imports this package too, so they load when used."""

from importlib import import_module
from typing import Any

__all__ = ["PyTorch", "PyTorchModel", "PyTorchPredictor"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sagemaker.pytorch' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'estimator' if name == 'PyTorch' else 'model'}"), name)
