"""A checkpoint ten times the size takes the same memory to quantise."""

import pytest

from quantize_scaling import CASES, measure


@pytest.mark.parametrize("more", ["layers", "rows"])
def test_ten_times_the_weights(more):
    small, large = measure(CASES[more])
    assert large.peak_kib <= small.peak_kib + 6144  # malloc may keep one buffer of rows


@pytest.mark.full
def test_ten_times_the_tensors():
    """Only the table of tensors grows."""
    small, large = measure(CASES["tensors"])
    assert large.peak_kib <= small.peak_kib + 7500 * 5  # KiB for each
