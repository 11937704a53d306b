"""Follows non-finite values from operator to operator, so that each can be traced to where it was born.

The first non-finite value of a pass is often an innocent mask. So each tensor carries its own origin, and what
counts is the one that reaches the loss or a gradient.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stepscope.probe import callsite
from stepscope.probe.torch.models import Layer
from stepscope.probe.torch.tape import parts_of
from stepscope.probe.torch.tensors import readable

_NO_VALUES = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")


class Birth(NamedTuple):
    operator: str | None  # None for a value that came from outside.
    layer: Layer | None = None
    line: str | None = None
    backward: bool = False
    is_mask: bool = False
    after_mask: bool = False
    dtype: str = ""
    operands: tuple[tuple[float, float], ...] = ()  # The range of each finite input.


def value_range(tensor: object) -> tuple[float, float] | None:
    values = readable(tensor) if isinstance(tensor, Tensor) else None
    if values is None or not values.is_floating_point() or not values.numel():
        return None
    low, high = torch.aminmax(values.float() if values.element_size() == 1 else values)
    return low.item(), high.item()


def _is_spoiled(span: tuple[float, float] | None) -> bool:
    return span is not None and not (math.isfinite(span[0]) and math.isfinite(span[1]))


class Taint(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: list[Layer | None] = []
        self.line: str | None = None  # Of the taped call under way.
        self.function: str | None = None  # Its name, if it is one of torch's losses, whose insides mean nothing.
        self._births: dict[int, Birth] = {}  # By storage, which views and saved tensors share.
        self._sites: dict[int, tuple[Layer | None, str | None]] = {}  # By the sequence number of an autograd node.

    def birth_of(self, tensor: Tensor) -> Birth | None:
        span = value_range(tensor)
        return self._known(tensor, span) if span is not None and _is_spoiled(span) else None

    def _known(self, tensor: Tensor, span: tuple[float, float]) -> Birth:
        return self._births.get(_storage(tensor)) or Birth(None, is_mask=span[1] < math.inf)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, node = func.overloadpacket.__name__, torch._C._current_autograd_node()
        given = parts_of((args, kwargs or {}))
        if func.is_view or name in _NO_VALUES:
            return func(*args, **(kwargs or {}))
        overwritten = given[:1] if name in ("copy_", "fill_", "zero_") else []
        inputs = [(part, span) for part in given[len(overwritten) :] if (span := value_range(part)) is not None]
        sources = [(self._known(part, span), math.isnan(span[1])) for part, span in inputs if _is_spoiled(span)]
        if node is None:
            site = (next(filter(None, reversed(self.layers)), None), self.line or callsite.user_line())
            self._sites.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        else:
            site, name = self._sites.get(node._sequence_nr(), (None, None)), node.name().partition("Backward")[0]
        result = func(*args, **(kwargs or {}))
        for output in parts_of(result):
            span = value_range(output)
            if span is None or not _is_spoiled(span):
                continue
            blamed = [birth for birth, is_nan in sources if is_nan] or [b for b, _ in sources if not b.is_mask]
            asked_for = any(isinstance(part, float) and math.isinf(part) for part in given)
            is_mask = not math.isnan(span[1]) and (
                asked_for or (bool(sources) and node is None and name != "nll_loss_forward")
            )
            finite = tuple(span for _, span in inputs if not _is_spoiled(span))[:3]
            born = Birth(
                (node is None and self.function) or name,
                *site,
                node is not None,
                is_mask,
                bool(sources),
                str(output.dtype)[6:],
                finite,
            )
            self._births[_storage(output)] = blamed[0] if blamed else born
        for output in parts_of(result):
            if isinstance(output, Tensor) and not func._schema.is_mutable and not _is_spoiled(value_range(output)):
                self._births.pop(_storage(output), None)
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
