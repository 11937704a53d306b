"""Reductions of a NumPy array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.compat.smdebug.core.reduction_config import ALLOWED_NORMS, ALLOWED_REDUCTIONS
from stepscope.compat.smdebug.exceptions import SMDebugValueError


def get_numpy_reduction(reduction_name: str, numpy_data: NDArray[Any], abs: bool = False) -> Any:
    """As in smdebug, `std` and `variance` divide by n, and a matrix gets its matrix norms."""
    known = [*ALLOWED_REDUCTIONS, *ALLOWED_NORMS]
    if reduction_name not in known:
        raise SMDebugValueError(f"there is no reduction {reduction_name!r}. Choose from: {', '.join(known)}.")
    values = np.asarray(numpy_data)
    is_norm = reduction_name in ALLOWED_NORMS
    if values.dtype.type.__module__ != "numpy" or (is_norm and values.dtype == np.float16 and values.ndim == 2):
        values = values.astype(np.float32)  # Such as bfloat16, which NumPy cannot compute with.
    values = np.abs(values) if abs else values
    if is_norm:
        is_matrix = values.ndim == 2 and np.isfinite(values).all()
        return np.linalg.norm(values if is_matrix else values.ravel(), int(reduction_name[1]))
    return getattr(np, "var" if reduction_name == "variance" else reduction_name)(values)
