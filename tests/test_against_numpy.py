"""Random calls give NumPy's answer. The entries are small whole numbers, so it is exact."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numerics import LAYOUTS, assert_identical, laid_out
from routes import FLOATS
from support import launches, whole_numbers

import hetmm

sizes = st.one_of(st.integers(1, 70), st.sampled_from([0, 1, 16, 33, 129]))
dtypes = st.sampled_from([*FLOATS, "float32", "int8", "int64", "bool"])
layouts = st.sampled_from(LAYOUTS)


@st.composite
def operands(draw):
    m, n, k = draw(sizes), draw(sizes), draw(sizes)
    stacks = mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3)
    left, right = draw(stacks).input_shapes
    a = whole_numbers(draw(st.sampled_from([(*left, m, k)] * 4 + [(k,)])), draw(dtypes), seed=1)
    b = whole_numbers(draw(st.sampled_from([(*right, k, n)] * 4 + [(k,)])), draw(dtypes), seed=2)
    a, b = laid_out(a, draw(layouts)), laid_out(b, draw(layouts))
    return (a, a.swapaxes(-1, -2)) if a.ndim > 1 and draw(st.integers(0, 5)) == 5 else (a, b)


@pytest.mark.parametrize("memory_limit", [None, 128 << 10, 2 << 20])
@pytest.mark.parametrize("engines", ["blas", "one", "staged", "twice", "pair", "one and blas"])
def test_matmul_and_gemm(request, device, pocl_pair, engines, memory_limit):
    if engines in ("staged", "twice"):
        request.getfixturevalue("discrete")
    options = {
        "blas": {"devices": []},
        "twice": {"devices": [device, device], "use_cpu": False, "k1": 0},
        "pair": {"devices": [device, pocl_pair[1]], "use_cpu": False, "k1": 0},
        "one and blas": {"devices": [device], "k0": 24, "recursion_point": 47},
    }.get(engines, {"devices": [device], "use_cpu": False})

    @settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
    @given(operands(), layouts, st.sampled_from(["new", "out", "gemm"]))
    def check(pair, layout, call):
        a, b = pair
        expected = np.matmul(a, b)
        c = laid_out(whole_numbers(expected.shape, expected.dtype, seed=3), layout)
        if call == "new":
            assert_identical(scheduler.matmul(a, b), expected)
        elif call == "out" or expected.dtype == bool:
            assert np.array_equal(scheduler.matmul(a, b, c), expected)
        else:
            expected = np.subtract(c, expected)
            assert np.array_equal(scheduler.gemm(a, b, c, alpha=-1, beta=1), expected)

        if a.size and b.size and expected.dtype.kind in "fc" and "blas" not in engines:
            assert launches(scheduler) > 0
        assert all(x.peak_bytes <= (memory_limit or np.inf) for x in scheduler.report.engines)

    with hetmm.Scheduler(memory_limit=memory_limit, **options) as scheduler:
        check()
