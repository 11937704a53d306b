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


def histograms(samples: list[NDArray[np.floating]]) -> NDArray[np.uint16]:
    """Count the finite values of each sample, one row per sample. Binning all at once is much cheaper."""
    values = np.concatenate(samples, dtype=np.float64)
    bins = _BIN_OF_TOP_BITS.take((values.view(np.int64) >> 52) & 0xFFF)
    np.putmask(bins, values == 0, ZERO_BIN)
    bins += np.repeat(np.arange(len(samples)) * (BINS + 1), [len(sample) for sample in samples])
    counts = np.bincount(bins, minlength=len(samples) * (BINS + 1)).reshape(len(samples), BINS + 1)
    return counts[:, :BINS].astype(np.uint16)
