"""`X.T @ X` is exactly symmetric, for about half the work and one upload of X."""

import numpy as np
import pytest
from numerics import LAYOUTS, assert_within, gaussian, laid_out
from routes import DEVICE_ROUTES, FLOATS, route_fixture, total

import hetmm

route = route_fixture()
device_route = route_fixture(DEVICE_ROUTES)


def assert_gram(c, x):
    assert np.array_equal(c, c.swapaxes(-1, -2))
    assert_within(16, c, x.swapaxes(-1, -2), x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_half_the_flops_and_one_upload(route, dtype):
    k, n = 40, 150
    x, summed = gaussian((k, n), dtype), np.result_type(dtype, "float32")
    full_flops = n * n * k * (8 if summed.kind == "c" else 2)
    for scheduler in route.scheduler(), route.scheduler(recursion_point=60):
        assert_gram(scheduler.matmul(x.T, x), x)
        route.assert_ran_fast(scheduler, dtype)
        assert 0.5 <= total(scheduler, "flops") / full_flops < 0.6
        if route.device is not None:
            assert total(scheduler, "bytes_to_device") == x.nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_x_and_out(route, layout):
    x = laid_out(gaussian((90, 77)), layout)
    for scheduler in hetmm.default_scheduler(), route.scheduler(recursion_point=50):
        assert_gram(scheduler.matmul(x.T, x), x)
        assert_gram(scheduler.matmul(x, x.T, laid_out(np.zeros((90, 90), "f4"), layout)), x.T)
    route.assert_ran_fast(scheduler, "float32")


@pytest.mark.parametrize("engines", [1, 2])
@pytest.mark.parametrize("memory_limit", [None, 384 << 10, 2 << 20])
def test_engines_and_memory_limits(route, engines, memory_limit):
    scheduler = route.scheduler(engines, memory_limit=memory_limit, deterministic=True)
    x = gaussian((200, 531))
    assert_gram(scheduler.matmul(x.T, x), x)
    route.assert_ran(scheduler)
    assert len(scheduler.report.engines) == (1 if route.device is None else engines)
    assert all(e.peak_bytes <= (memory_limit or np.inf) for e in scheduler.report.engines)


def test_k_split_between_engines(device_route):
    scheduler, x = device_route.scheduler(2, deterministic=True), gaussian((8000, 37))
    assert_gram(scheduler.matmul(x.T, x), x)
    assert [engine.launches > 0 for engine in scheduler.report.engines] == [True, True]
    assert total(scheduler, "bytes_to_device") == x.nbytes


def test_stacks(route):
    scheduler, x = route.scheduler(), gaussian((2, 3, 50, 21))
    assert_gram(scheduler.matmul(x.swapaxes(-1, -2), x), x)
    route.assert_ran_fast(scheduler, "float32")


@pytest.mark.parametrize("shape", [(60, 141), (3000, 30)])
def test_gemm_adds_each_half_to_its_own_entries_of_c(route, shape):
    scheduler = route.scheduler(2, recursion_point=max(shape) // 2)
    x, c = gaussian(shape), gaussian((shape[1], shape[1]), seed=1)
    assert_within(16, scheduler.gemm(x.T, x, c.copy(), alpha=0.7, beta=1.3), x.T, x, c, 0.7, 1.3)
    result = scheduler.gemm(x.T, x, c + c.T, alpha=0.7, beta=1.3)
    assert np.array_equal(result, result.T)
    route.assert_ran(scheduler)


def test_lookalikes_are_not_mirrored(route):
    scheduler, x = route.scheduler(), gaussian((30, 30), "complex64")
    for a, b in (x, x), (x.conj().T, x), (x[:-1].T, x[1:]), (x.real.T, x.imag), (x.T[:20], x):
        assert_within(16, scheduler.matmul(a, b), a, b)
