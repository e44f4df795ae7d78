"""Adding a product to C through NumPy's own BLAS, and doing without."""

import itertools

import numpy as np
import pytest
from support import whole_numbers

import hetmm
from hetmm.host import cblas


def layouts(matrix):
    around = np.full(np.add(matrix.shape, 3), np.nan, matrix.dtype)
    for order in "CF":
        yield matrix.copy(order)
        inside = around.copy(order)[1:-2, 2:-1]
        inside[...] = matrix
        yield inside


@pytest.mark.skipif(not cblas.available(), reason="this NumPy brings no OpenBLAS of its own")
@pytest.mark.parametrize("dtype", ["f", "d", "F", "D"])
@pytest.mark.parametrize(("m", "n", "k"), list(itertools.product((1, 5), (1, 6), (1, 7))))
def test_every_layout(dtype, m, n, k):
    a, b, c = (whole_numbers(x, dtype, seed) for seed, x in enumerate([(m, k), (k, n), (m, n)]))
    for left, right in itertools.product(layouts(a), layouts(b)):
        for total in layouts(c):
            cblas.add_product(left, right, total, -1)
            np.testing.assert_array_equal(total, c - a @ b)


@pytest.mark.parametrize("available", sorted({False, cblas.available()}))
@pytest.mark.parametrize("winograd", [0, 1])
def test_long_products_in_steps_with_and_without_it(monkeypatch, available, winograd):
    monkeypatch.setattr(cblas, "available", lambda: available)
    monkeypatch.setattr("hetmm.planning.tiling._LONGEST_BLAS_CALL_SECONDS", 2e-6)
    a, b = whole_numbers((70, 3001)), whole_numbers((3001, 90), seed=1)
    steps = []
    with hetmm.Scheduler([], winograd=winograd, progress=lambda *x: steps.append(x)) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert len(steps) > 3
    assert (scheduler.report.engines[0].peak_bytes == 0) == (available and not winograd)
