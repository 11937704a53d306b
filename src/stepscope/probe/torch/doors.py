"""Containment for the methods that PyTorch's patches call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Method = TypeVar("_Method", bound=Callable[..., Any])

_modes = torch._C._len_torch_function_stack
_without_modes = torch._C.DisableTorchFunction


def door(feature: str) -> Callable[[_Method], _Method]:
    """Like `contained`. In addition, the script's own modes do not see what the method asks of its tensors."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def guarded(self: Any, *args: Any) -> Any:
            if feature in self.faults.disabled:
                return None
            try:
                if not _modes():
                    return method(self, *args)
                with _without_modes():
                    return method(self, *args)
            except Exception as error:
                self.faults.disable(feature, error)
                return None

        vars(guarded)["feature"] = feature
        return cast("_Method", guarded)

    return decorate
