"""A tensor in the host's memory as a NumPy array, on which small reductions cost a fraction of torch's.

`Tensor.numpy()` would forbid resizing the tensor's storage ever after, which sharding and `out=` rely on.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "int64", "int32", "uint8", "bool")}

_HEAD = 48
_HEAD_BYTES = 4 * _HEAD
_head_at = (ctypes.c_float * _HEAD).from_address


@functools.lru_cache(maxsize=1024)
def _buffer_at(size: int) -> Any:
    return (ctypes.c_char * size).from_address


def view_of(tensor: Tensor) -> NDArray[Any] | None:
    """A flat view that is valid only until the script runs again, or None for any but the plainest tensor."""
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None or type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
        return None
    try:
        address = tensor.data_ptr()
        if not address or not tensor.is_contiguous() or tensor.is_nested or tensor.is_neg():
            return None
    except RuntimeError:  # It is sparse or inside a transform, and has no storage of its own.
        return None
    return np.frombuffer(_buffer_at(tensor.nbytes)(address), dtype)


def head_of(tensor: Tensor) -> list[float] | None:
    """The first values of a plain, dense float32 tensor on the host, with no operator run. None for any other."""
    if tensor.dtype is not torch.float32 or tensor.nbytes < _HEAD_BYTES or not tensor.is_contiguous():
        return None
    address = tensor.data_ptr()
    return _head_at(address)[:] if address else None
