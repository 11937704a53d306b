import numpy as np

from stepscope.format.histogram import BINS, LOWEST_EXPONENT, ZERO_BIN, histograms


def bin_of(value):
    (counts,) = histograms([np.array([value])])
    return int(counts.argmax()) if counts.any() else None


def test_the_grid_is_signed_and_by_powers_of_two():
    one = ZERO_BIN + 1 - LOWEST_EXPONENT
    assert [bin_of(v) for v in (0.0, -0.0, 0.99, 1.0, 1.99, 2.0)] == [ZERO_BIN, ZERO_BIN, one - 1, one, one, one + 1]
    assert bin_of(-1.0) == 2 * ZERO_BIN - one


def test_extremes_land_in_the_outer_bins_and_non_finite_values_in_none():
    assert [bin_of(v) for v in (5e-324, 1e308, -1e308)] == [ZERO_BIN + 1, BINS - 1, 0]
    assert [bin_of(v) for v in (np.nan, np.inf, -np.inf)] == [None] * 3


def test_histograms_of_parts_add_up_to_that_of_the_whole():
    values = np.random.default_rng(0).normal(size=900).astype(np.float32)
    first, empty, second, whole = histograms([values[:100], values[:0], values[100:], values])
    assert np.array_equal(first + second, whole)
    assert (whole.sum(), empty.sum()) == (900, 0)
