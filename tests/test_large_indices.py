"""Offsets and counts past 32 bits."""

import numpy as np
import pytest
from support import launches, whole_numbers

import hetmm


def test_rows_that_lie_gigabytes_apart(each_link, tmp_path):
    """The file is sparse, and only a few of its pages are touched."""
    vast = np.memmap(tmp_path / "sparse", "float32", "w+", shape=(70, 1 << 26))
    a, b, c = vast[:, :60], vast[:60, 100:150], vast[:, -50:]
    a[...], b[...], c[...] = (whole_numbers(x.shape, seed=i) for i, x in enumerate((a, b, c)))
    product = np.array(a) @ np.array(b)
    with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
        expected = product + c
        np.testing.assert_array_equal(scheduler.gemm(a, b, c, beta=1), expected)
        np.testing.assert_array_equal(scheduler.matmul(a, b, c), product)
        assert launches(scheduler)


@pytest.mark.gpu
def test_a_matrix_of_more_than_two_to_the_31_entries(device):
    """It is first the result, then each operand. Its entries are whole, so all sums are exact."""
    n = 46400
    random = np.random.default_rng(0)
    u, v, probe = (random.integers(-1, 2, (n, 8)).astype("float32") for _ in range(3))
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        vast = scheduler.matmul(u, v.T)
        assert vast.size > 2**31
        assert launches(scheduler)
        np.testing.assert_array_equal(vast[-100:], u[-100:] @ v.T)
        np.testing.assert_array_equal(vast @ probe, u @ (v.T @ probe))

        np.testing.assert_array_equal(scheduler.matmul(vast, probe), u @ (v.T @ probe))
        assert launches(scheduler)
        np.testing.assert_array_equal(scheduler.matmul(probe.T, vast), (probe.T @ u) @ v.T)
        assert launches(scheduler)
