"""The calls by which a script makes its loss from a model's output, kept so that they can be run once more."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepscope.probe.torch.tensors import autocast_state

CALLS = 128

# What can make a NaN or inf of ordinary numbers, in the forward or the backward pass.
_RISKY = {
    "acos", "acosh", "arccos", "asin", "atan2", "atanh", "cdist", "cholesky", "cosine_similarity", "dist", "erfinv",
    "exp", "expm1", "inv", "kl_div", "lgamma", "linalg_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2",
    "logdet", "logit", "norm", "reciprocal", "rsqrt", "sqrt", "std", "var", "xlogy",
}  # fmt: skip
_DIVISIONS = ("div", "truediv", "true_divide", "rtruediv", "rdiv")


class Slot(NamedTuple):
    """Stands for the result of an earlier call, which is not kept alive."""

    number: int


class Taped(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[int]
    line: str | None
    autocast: list[tuple[str, torch.dtype]]
    grad: bool


def is_risky(function: Any, args: tuple[Any, ...]) -> bool:
    name = getattr(function, "__name__", "").strip("_")
    if name == "pow":
        return not isinstance(args[-1], (int, float)) or args[-1] < 1 or args[-1] % 1 != 0
    return name in _RISKY or (name in _DIVISIONS and (name[0] == "r" or isinstance(args[-1], (Tensor, Slot))))


class Tape:
    def __init__(self) -> None:
        self.calls: list[Taped] = []
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._count = 0

    def slot_of(self, tensor: Tensor) -> Slot | None:
        entry = self._slots.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def wired(self, value: Any) -> Any:
        """Arguments, with a slot in place of each tensor that is on the tape."""
        if isinstance(value, Tensor):
            return self.slot_of(value) or value
        if type(value) in (tuple, list):
            return type(value)([self.wired(item) for item in value])
        return {key: self.wired(item) for key, item in value.items()} if type(value) is dict else value

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor], line: str | None) -> None:
        if len(self.calls) < CALLS:
            autocast = autocast_state() if torch._C._is_any_autocast_enabled() else []
            numbers = list(range(self._count, self._count + len(results)))
            call = Taped(
                function, self.wired(args), self.wired(kwargs), numbers, line, autocast, torch.is_grad_enabled()
            )
            self.calls.append(call)
            self._count += len(results)
            for number, tensor in zip(numbers, results):
                self._slots[id(tensor)] = (weakref.ref(tensor), Slot(number))

    def leading_to(self, slot: Slot) -> list[Taped]:
        """The calls that a result depends on, in order. The others may have side effects."""
        needed, calls = {slot.number}, []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                calls.append(call)
                needed.update(part.number for part in parts_of((call.args, call.kwargs)) if type(part) is Slot)
        return calls[::-1]


def parts_of(value: Any) -> list[Any]:
    if type(value) in (tuple, list, dict):
        return [part for item in (value.values() if type(value) is dict else value) for part in parts_of(item)]
    return [value]
