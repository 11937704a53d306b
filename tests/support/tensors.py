"""Awkward tensors, and what their statistics must be."""

import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from stepscope.format import histogram
from stepscope.probe.summaries import SAMPLE_SIZE

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
WHOLE = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 16, 16, 33]), max_size=4))
    dtype = draw(st.sampled_from([torch.float32] * 6 + FLOATS * 2 + WHOLE))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    scale = draw(st.sampled_from([1.0, 1.0, 100.0, 6e4, 1e-7, 1e-25, 1e-42, 1e20, 1e38, 1e-170, 1e170]))
    values = np.array(generator.normal(draw(st.sampled_from([0.0, 3.0])), draw(st.sampled_from([0.0, 1.0])), shape))
    values *= scale if dtype in FLOATS else 20
    specials = [0.0, math.nan, math.inf, -math.inf] if dtype in FLOATS else [0.0]
    for special in draw(st.lists(st.sampled_from(specials), max_size=3)) if values.size else ():
        values.flat[generator.integers(values.size, size=draw(st.sampled_from([1, values.size])))] = special
    tensor = torch.from_numpy(values).to(dtype)
    layout = draw(st.sampled_from(["dense", "permuted", "gaps", "repeated"]))
    if layout != "dense":
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if layout == "gaps" and shape:
        return tensor[..., ::2]
    return tensor.expand(3, *tensor.shape) if layout == "repeated" else tensor


def assert_agrees(row, array):
    """A row of statistics says what float64 NumPy says of the array."""
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    assert (list(row.shape), row.elements, row.exact) == (list(array.shape), values.size, True)
    counts = [test(values).sum() for test in (np.isnan, np.isposinf, np.isneginf)]
    assert [row.nan, row.pos_inf, row.neg_inf] == counts
    if not finite.size:
        assert all(value is None or math.isnan(value) for value in (row.norm, row.mean, row.min, row.max))
        return
    peak = np.abs(finite).max() or 1.0
    assert (row.min, row.max) == (finite.min(), finite.max())
    assert row.norm == pytest.approx(np.linalg.norm(finite / peak) * peak, rel=2e-4, abs=0)
    assert row.mean == pytest.approx((finite / peak).mean() * peak, abs=5e-5 * peak)
    if values.size <= SAMPLE_SIZE:
        distance = np.clip(np.frexp(finite)[1] - histogram.LOWEST_EXPONENT, 1, histogram.BINS_PER_SIGN)
        expected = np.bincount(histogram.ZERO_BIN + distance * np.sign(finite).astype(int), minlength=histogram.BINS)
        assert row.histogram.tolist() == expected.tolist()
        assert row.zero_share == pytest.approx((finite == 0).mean())
