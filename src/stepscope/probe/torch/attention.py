"""The scores that attention takes a softmax of. Fused kernels never show them, so a corner is worked out anew."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepscope.probe.torch.tensors import readable

FUSED = id(F.scaled_dot_product_attention)
SOFTMAXES = {id(F.softmax), id(torch.softmax), id(Tensor.softmax)}

_POSITIONS = 32


def of_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = [readable(arg) for arg in args[:2] if isinstance(arg, Tensor)]
    if (
        not given
        or given[0] is None
        or given[0].dim() < 3
        or not all(arg.numel() for arg in args[:2] if isinstance(arg, Tensor))
    ):
        return None
    if id(func) != FUSED:
        return _first(given[0])[..., :_POSITIONS, :].float().amax(-1)  # The largest of a row is never a mask.
    if len(given) < 2 or given[1] is None:
        return None
    queries, keys = (_first(side)[:, :_POSITIONS].float() for side in (given[0], given[1]))
    return _largest(queries[: len(keys)], keys[: len(queries)], kwargs.get("scale"))


def of_module(module: nn.MultiheadAttention, args: tuple[Any, ...]) -> Tensor | None:
    weight = module._parameters.get("in_proj_weight")
    given = [readable(value) for value in (weight, *args[:2]) if isinstance(value, Tensor)]
    if len(given) < 3 or given[0] is None or given[1] is None or given[2] is None or not args[0].numel():
        return None
    sides = []
    for values, part in zip((given[1], given[2]), given[0].chunk(3)):
        values = values if values.dim() == 2 else values[0] if module.batch_first else values[:, 0]
        projected = values[:_POSITIONS].to(part.dtype) @ part.T
        sides.append(projected.float().unflatten(1, (module.num_heads, -1)).transpose(0, 1))
    return _largest(sides[0], sides[1], None)


def _first(tensor: Tensor) -> Tensor:
    while tensor.dim() > 3:
        tensor = tensor[0]
    return tensor[:8]


def _largest(queries: Tensor, keys: Tensor, scale: float | None) -> Tensor:
    scaled: Tensor = (queries @ keys.transpose(1, 2)).amax(-1) * (scale or queries.shape[-1] ** -0.5)
    return scaled
