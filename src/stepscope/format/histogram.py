"""The signed log2 grid of every histogram.

A fixed grid needs no pass to find the range, and histograms of different steps and shards simply add up.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

LOWEST_EXPONENT = -46
BINS_PER_SIGN = 64
ZERO_BIN = BINS_PER_SIGN
BINS = 2 * BINS_PER_SIGN + 1

_NOT_FINITE = BINS


def _bin_of_top_bits() -> NDArray[np.intp]:
    """The bin for each value of a float64's sign and exponent bits."""
    distance = np.clip(np.arange(2048) - 1023 - LOWEST_EXPONENT, 0, BINS_PER_SIGN - 1) + 1
    table = np.concatenate([ZERO_BIN + distance, ZERO_BIN - distance])
    table[[2047, 4095]] = _NOT_FINITE
    return table


_BIN_OF_TOP_BITS = _bin_of_top_bits()


_ROWS_AT_ONCE = 16  # Few enough that the work stays in the processor's cache.
_FIRST, _LAST = 127 + LOWEST_EXPONENT, 127 + LOWEST_EXPONENT + BINS_PER_SIGN - 1  # As float32 exponents.


def histograms(samples: list[NDArray[np.floating]]) -> NDArray[np.uint16]:
    """Count the finite values of each sample, one row per sample. Binning many at once is much cheaper."""
    counts = np.empty((len(samples), BINS), np.uint16)
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        some = samples[start : start + _ROWS_AT_ONCE]
        values, rows = np.concatenate(some), counts[start : start + _ROWS_AT_ONCE]
        lengths = [len(sample) for sample in some]
        if values.dtype != np.float32 or not _count_exponents(values, lengths, rows):
            _look_up_bins(values.astype(np.float64), lengths, rows)
    return counts


def _count_exponents(values: NDArray[np.floating], lengths: list[int], rows: NDArray[np.uint16]) -> bool:
    """The quick way, which fails on subnormal values: they have the same exponent as zero."""
    keys = np.repeat(np.arange(0, 512 * len(rows), 512), lengths)
    keys += values.view(np.uint32) >> 23
    found = np.bincount(keys, minlength=512 * len(rows)).reshape(-1, 2, 256)
    rows[:, ZERO_BIN] = zeros = found[:, 0, 0] + found[:, 1, 0]
    sides = found[:, :, _FIRST : _LAST + 1]
    sides[:, :, 0] += found[:, :, 1:_FIRST].sum(axis=2)
    sides[:, :, -1] += found[:, :, _LAST + 1 : 255].sum(axis=2)
    rows[:, ZERO_BIN + 1 :], rows[:, :ZERO_BIN] = sides[:, 0], sides[:, 1, ::-1]
    return bool(zeros.sum() == np.count_nonzero(values == 0))


def _look_up_bins(values: NDArray[np.float64], lengths: list[int], rows: NDArray[np.uint16]) -> None:
    bins = _BIN_OF_TOP_BITS.take((values.view(np.int64) >> 52) & 0xFFF)
    np.putmask(bins, values == 0, ZERO_BIN)
    bins += np.repeat(np.arange(len(rows)) * (BINS + 1), lengths)
    rows[:] = np.bincount(bins, minlength=len(rows) * (BINS + 1)).reshape(-1, BINS + 1)[:, :BINS]
