"""The accuracy contract on awkward values, on every engine."""

import itertools

import numpy as np
import pytest
from numerics import assert_within, gaussian, widened
from routes import FLOATS, route_fixture
from support import launches

import hetmm

route = route_fixture()

M, N, K = 70, 45, 600


def powers_of_two(count, spread, dtype, seed):
    exponents = np.random.default_rng(seed).integers(-spread, spread + 1, count)
    return (2.0**exponents).astype(dtype)


def ieee_product(a, b):
    """Term by term, so that it owes nothing to a BLAS."""
    with np.errstate(invalid="ignore"):
        return (widened(a)[:, :, np.newaxis] * widened(b)).sum(axis=1).astype(a.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_badly_scaled_rows_columns_and_inner_dimension(route, dtype):
    scheduler = route.scheduler()
    a, b = gaussian((M, K), dtype, 1), gaussian((K, N), dtype, 2)
    rows, columns, inner = (powers_of_two(size, 20, dtype, size) for size in (M, N, K))
    for left, right in [
        (a * rows[:, np.newaxis], b * columns),
        (a * inner, b),
        (a * inner, b / inner[:, np.newaxis]),
        (a * inner, b * inner[:, np.newaxis]),
        (a * rows[:, np.newaxis] * inner, b * columns / inner[:, np.newaxis]),
    ]:
        assert_within(16, scheduler.matmul(left, right), left, right)
        route.assert_ran_fast(scheduler, dtype)


def test_one_dominant_term(route):
    """Every later addition rounds at its size. BLAS sums in longer runs, and so passes 16."""
    scheduler, weights = route.scheduler(), np.ones(3000, "f")
    weights[0] = 1e3
    a, b = gaussian((200, 3000), seed=1) * weights, gaussian((200, 3000), seed=2) * weights
    assert_within(3008 if route.name == "blas" else 16, scheduler.matmul(a, b.T), a, b.T)
    route.assert_ran_fast(scheduler, "float32")


def test_long_sums(route):
    scheduler, k = route.scheduler(), 40_000
    a, b = gaussian((9, k), seed=1), gaussian((k, 7), seed=2)
    assert_within(16, scheduler.matmul(a, b), a, b)
    assert_within(k + 8, scheduler.matmul(abs(a), abs(b)), abs(a), abs(b))
    route.assert_ran_fast(scheduler, "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_tiny_and_huge_operands(route, dtype):
    """The products are all in range. The first operand is subnormal at one end."""
    scheduler, limits = route.scheduler(), np.finfo(dtype)
    a, b = gaussian((33, 40), dtype, 1), gaussian((40, 35), dtype, 2)
    low, high = limits.minexp, limits.maxexp
    for exponents in [
        (low - 12, high - 20),
        (low + 2, high - 4),
        (low // 2 + 20, low // 2 + 20),
        (high // 2 - 5, high // 2 - 5),
        (high - 3, -10),
    ]:
        for i, j in exponents, exponents[::-1]:
            left, right = (x * limits.dtype.type(2.0**e) for x, e in ((a, i), (b, j)))
            assert_within(16, scheduler.matmul(left, right), left, right)
            route.assert_ran(scheduler)


def test_a_gaussian_kernel_matrix_stays_on_the_fast_kernel(route):
    scheduler, points = route.scheduler(), np.linspace(0, 30, 200)
    a = np.exp(-((points[:, np.newaxis] - points) ** 2)).astype("float32")
    assert 0 < a[a > 0].min() < np.finfo("float32").smallest_normal
    b = gaussian((200, 50))
    assert_within(16, scheduler.matmul(a, b), a, b)
    route.assert_ran_fast(scheduler, "float32")
    scheduler.matmul(a, a)
    route.assert_ran_fast(scheduler, "float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_identity_changes_nothing(route, dtype):
    scheduler, limits = route.scheduler(), np.finfo(dtype)
    identity, ordinary = np.eye(67, dtype=dtype), gaussian((67, 67), dtype)
    extreme = ordinary * powers_of_two((67, 67), limits.maxexp - 4, dtype, seed=1)
    extreme[0, :4] = limits.max, -limits.max, limits.smallest_subnormal, limits.smallest_normal
    for a in extreme, np.full_like(identity, 1 + limits.eps), ordinary:
        assert np.array_equal(scheduler.matmul(a, identity), a)
        assert np.array_equal(scheduler.matmul(identity, a), a)
        route.assert_ran(scheduler)
    route.assert_ran_fast(scheduler, dtype)


def test_whole_numbers_are_exact_up_to_the_limit(route):
    scheduler, random = route.scheduler(), np.random.default_rng(0)
    for left_bits, right_bits, k in (22, 1, 1), (11, 11, 2), (17, 2, 16), (7, 7, 512):
        a = random.integers(1 - 2**left_bits, 2**left_bits, (40, k))
        b = random.integers(1 - 2**right_bits, 2**right_bits, (k, 30))
        assert (abs(a) @ abs(b)).max() < 2**23
        assert np.array_equal(scheduler.matmul(a.astype("float32"), b.astype("float32")), a @ b)
        route.assert_ran_fast(scheduler, "float32")


def test_float16_is_summed_in_float32_and_rounded_once(route):
    scheduler = route.scheduler(recursion_point=1000)
    a, b = np.ones((3, 4100), "float16"), np.ones((4100, 2), "float16")
    assert (scheduler.matmul(a, b) == 4100).all()  # a float16 sum would stick at 2048
    c = np.ones((3, 2), "float16")
    assert (scheduler.gemm(a[:, :2049], b[:2049], c, beta=1) == 2050).all()
    assert (scheduler.gemm(a * np.float16(256), b, c, alpha=1 / 256) == 4100).all()
    assert np.isposinf(scheduler.matmul(a * np.float16(256), b)).all()
    route.assert_ran_fast(scheduler, "float16")


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_inf_and_nan_come_out_where_ieee_puts_them(route, dtype, precision):
    scheduler = route.scheduler(recursion_point=20, precision=precision)
    random = np.random.default_rng(0)
    for m, n, k in (5, 5, 5), (1, 9, 7), (9, 1, 7), (6, 7, 1), (37, 33, 35):
        a, b = (random.integers(-1, 3, shape).astype(dtype) for shape in ((m, k), (k, n)))
        for matrix, value in itertools.product((a, b), (np.inf, -np.inf, np.nan)):
            matrix.flat[random.integers(matrix.size)] = value
            np.testing.assert_array_equal(scheduler.matmul(a, b), ieee_product(a, b))
            route.assert_ran(scheduler)


@pytest.mark.parametrize("dtype", FLOATS)
def test_padding_does_not_leak_inf_times_zero(route, dtype):
    scheduler, a = route.scheduler(), np.ones((5, 5), dtype)
    a[4, 4] = np.inf
    c = scheduler.matmul(a, np.ones_like(a))
    assert (c[:4] == 5).all()
    assert np.isposinf(c[4].real).all() if c.dtype.kind == "f" else not np.isfinite(c[4]).any()
    route.assert_ran(scheduler)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_overflow_gives_inf(route, precision):
    scheduler, a = route.scheduler(precision=precision), np.full((5, 9), 2.0**70, "float32")
    assert np.isneginf(scheduler.matmul(a, -a.T)).all()
    route.assert_ran(scheduler)


def test_high_precision_keeps_its_normwise_bound(route):
    scheduler = route.scheduler()
    a, b = gaussian((M, K), seed=1), gaussian((K, N), seed=2)
    rows, columns, inner = (powers_of_two(size, 30, "float32", size) for size in (M, N, K))
    for left, right in [
        (a, b),
        (a * rows[:, np.newaxis], b * columns),
        (a * inner, b / inner[:, np.newaxis]),
        (a * np.float32(2.0**-120), b * np.float32(2.0**120)),
    ]:
        result = scheduler.matmul(left, right, precision="high")
        x, y = widened(left), widened(right)
        largest = np.outer(abs(x).max(axis=1), abs(y).max(axis=0))
        bound = (K + 8) * 2.0**-23 * (abs(x) @ abs(y)) + K * 2.0**-38 * largest
        assert (abs(result - x @ y) <= bound).all()
        route.assert_ran_fast(scheduler, "float32", "high")


def test_high_precision_leaves_float64_alone(route):
    scheduler, a = route.scheduler(precision="high"), gaussian((20, 20), "float64")
    assert np.array_equal(scheduler.matmul(a, np.eye(20)), a)
    route.assert_ran_fast(scheduler, "float64")


def test_subnormals_survive(route):
    scheduler, a = route.scheduler(), np.full((64, 64), 2.0**-140, "float32")
    assert (scheduler.matmul(a, 2.0**100 * np.eye(64, dtype="float32")) == 2.0**-40).all()
    route.assert_ran(scheduler)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("path", ["device", "discrete"])
def test_subnormals_are_kept_from_a_device_that_flushes_them(request, path, pretend, dtype):
    index = request.getfixturevalue(path)
    pretend(index, flushes_subnormals=True)
    a, b = np.ones((64, 64), dtype), np.float32(2.0**100) * np.eye(64, dtype=dtype)
    with hetmm.Scheduler([index], use_cpu=False, recursion_point=32) as scheduler:
        scheduler.matmul(a, b)
        assert [engine.kind for engine in scheduler.report.engines] == ["opencl"]

        for where in np.s_[0, 0], np.s_[-1, -1], np.s_[:]:
            a[...], a[where] = 0, 2.0**-140
            c = scheduler.gemm(a, b, np.full_like(a, 2.0**-40), beta=1)
            assert np.array_equal(c, 2.0**-40 * (1 + (a != 0)))
            assert "blas" in {engine.kind for engine in scheduler.report.engines}
        assert launches(scheduler) == 0


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_device_without_fp64_leaves_it_to_another_engine(pocl_pair, pretend, dtype):
    first, second = pocl_pair
    singles = {"float32": ("portable",), "float32-high": ("portable",), "float64": ()}
    pretend(first, fp64=False, kernels=singles, name="single only")
    a = np.full((8, 8), 1 + 2**-40, dtype)
    for devices, kind in ([first], "blas"), ([first, second], "opencl"):
        with hetmm.Scheduler(devices, use_cpu=False, k1=0) as scheduler:
            assert np.array_equal(scheduler.matmul(a, np.eye(8)), a)
            [engine] = scheduler.report.engines
            assert engine.kind == kind
            assert engine.name != "single only"
            scheduler.matmul(np.eye(8, dtype="float32"), np.eye(8, dtype="float32"))
            assert launches(scheduler) > 0
