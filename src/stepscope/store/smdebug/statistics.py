"""The statistics of a tensor that smdebug saved whole, or of which it saved some reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.format import histogram

_SAMPLE_SIZE = 1024


def of_array(array: NDArray[Any], *, is_relu: bool) -> dict[str, Any]:
    """The columns of `stats` from `dtype` to `active_units`."""
    with np.errstate(all="ignore"):
        values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
        finite = values[np.isfinite(values)]
        stride = -(-len(finite) // _SAMPLE_SIZE) or 1
        while stride > 1 and math.gcd(stride, len(finite)) > 1:  # So that no row or column is favoured.
            stride += 1
        sample = finite[::stride]
        columns = {
            **of_reductions({}, list(array.shape)),
            "dtype": str(array.dtype),
            "nan": int(np.isnan(values).sum()),
            "pos_inf": int(np.isposinf(values).sum()),
            "neg_inf": int(np.isneginf(values).sum()),
            "histogram": histogram.histograms([sample])[0],
        }
        if len(finite):
            unit = float(np.abs(finite).max()) or 1.0
            columns.update(min=float(finite.min()), max=float(finite.max()), zero_share=float((sample == 0).mean()))
            columns.update(norm=float(np.linalg.norm(finite / unit)) * unit, mean=float((finite / unit).mean()) * unit)
    if is_relu and array.ndim in (2, 4):
        active = np.moveaxis(array != 0, 1, 0).reshape(array.shape[1], -1).any(axis=1)
        columns.update(units=len(active), active_units=np.packbits(active).tobytes().hex())
    return columns


def of_reductions(reduced: Mapping[str, float], shape: list[int] | None) -> dict[str, Any]:
    known = {name: value for name, value in reduced.items() if math.isfinite(value)}
    return {
        "dtype": "",
        "shape": shape or [],
        "elements": 0 if shape is None or math.prod(shape) >= 2**63 else math.prod(shape),
        "exact": True,
        "norm": known.get("l2", known.get("abs_l2")),
        **{name: known.get(name) for name in ("mean", "min", "max")},
        **dict.fromkeys(("nan", "pos_inf", "neg_inf", "units"), 0),
        "zero_share": None,
        "histogram": np.zeros(histogram.BINS, np.uint16),
        "active_units": None,
    }
