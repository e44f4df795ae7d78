"""Half-width floats, integers and Booleans: they travel as they are, and come out as NumPy's do."""

import numpy as np
import pytest
from numerics import LAYOUTS, assert_identical, assert_within, gaussian, laid_out
from routes import route_fixture, total
from tensor_cores import tensor_cores_fixture

import hetmm

route = route_fixture(("blas", "portable", "staged"))
device_route = route_fixture(("portable", "staged"))
tensor_cores = tensor_cores_fixture()

M, N, K = 131, 67, 259
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


def half_type(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def integers(shape, dtype, bits=64, seed=0):
    """Of at most so many bits, with the extremes among them."""
    info = np.iinfo(dtype)
    low, high = (
        max(info.min, -(2 ** (bits - 1))),
        min(info.max, 2 ** (bits - 1) - 1 + (bits == 64) * 2**63),
    )
    values = np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)
    values.flat[0], values.flat[-1] = low, high
    return values


def assert_traffic(scheduler, up, down):
    assert total(scheduler, "bytes_to_device") == sum(x.nbytes for x in up)
    assert total(scheduler, "bytes_from_device") == down.nbytes


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_travel_at_their_own_width(device_route, name):
    scheduler, dtype = device_route.scheduler(), half_type(name)
    a, b = gaussian((M, K)).astype(dtype), gaussian((K, N), seed=1).astype(dtype)
    single = scheduler.gemm(a, b, np.empty((M, N), "float32"))
    assert_traffic(scheduler, (a, b), single)
    assert_within(16, single, a.astype("f"), b.astype("f"))
    result = scheduler.matmul(a, b)
    assert_traffic(scheduler, (a, b), result)
    assert_identical(result, single.astype(np.matmul(a[:1], b[:, :1]).dtype))
    for wider in "float32", "float64":
        result = scheduler.matmul(a, other := b.astype(wider))
        assert_traffic(scheduler, (a, other), result)
        assert_within(16, result, a.astype(wider), other)


def test_float16_comes_down_wide_unless_that_rounds_only_once(device_route):
    scheduler = device_route.scheduler()
    a, b, c = (gaussian(x, "float16", i) for i, x in enumerate([(M, K), (K, N), (M, N)]))
    single = scheduler.gemm(a, b, np.empty((M, N), "float32"))
    expected = (np.float32(0.3) * single + np.float32(2) * c).astype("float16")
    assert_identical(scheduler.gemm(a, b, c, alpha=0.3, beta=2), expected)
    assert_traffic(scheduler, (a, b), single)


@pytest.mark.parametrize("dtype", ["float16", "bool", "int8"])
def test_the_parts_of_a_split_k_are_summed_before_they_are_narrowed(device_route, dtype):
    scheduler, random = device_route.scheduler(2), np.random.default_rng(0)
    if dtype == "bool":
        a, b = random.random((2, 20, 20_000)) < 0.007
    else:
        a, b = random.integers(-9, 10, (2, 20, 20_000)).astype(dtype)
    assert scheduler.plan(20, 20, 20_000, dtype).tiling.parts > 1
    assert_identical(scheduler.matmul(a, b.T), a @ b.T)
    device_route.assert_ran(scheduler)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_take_one_tensor_core_product(tensor_cores, name):
    dtype, c = half_type(name), np.empty((M, N), "float32")
    a, b = gaussian((M, K)), gaussian((K, N), seed=1)
    tiny = 2.0**-22 if name == "float16" else 2.0**-130
    with tensor_cores.scheduler() as scheduler:
        for layout, left, right in ("C", a, b), ("F", a, b), ("C", a * np.float32(tiny), b * 999):
            left, right = laid_out(left.astype(dtype), layout), right.astype(dtype)
            assert_within(4, scheduler.gemm(left, right, c), left.astype("f"), right.astype("f"))
            assert tensor_cores.passed(scheduler, name)
        wide = a.astype(dtype)
        wide[0, :3] = 60_000, tiny, np.inf if name == "bfloat16" else 1
        result = scheduler.gemm(wide[1::-1], np.eye(K, N).astype(dtype), c[:2])
        assert not tensor_cores.passed(scheduler, name)
        assert_identical(result[0], wide[1, :N].astype("f"))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_equal_numpys_bit_for_bit(route, dtype):
    scheduler = route.scheduler()
    for bits, layout in zip((3, 13, 27, 64), LAYOUTS[::2], strict=True):
        a, b = integers((M, K), dtype, bits), integers((K, N), dtype, bits, seed=1)
        assert_identical(result := scheduler.matmul(laid_out(a, layout), b), a @ b)
        route.assert_ran(scheduler)
        if route.device is not None:
            assert_traffic(scheduler, (a, b), result)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_take_as_many_bytes_as_their_range_needs(tensor_cores, dtype):
    use = "int64" if "64" in dtype else "int32"
    with tensor_cores.scheduler() as scheduler:
        for left, right in (8, 8), (9, 8), (16, 25), (41, 17), (64, 64):
            a, b = integers((M, 130), dtype, left), integers((130, N), dtype, right, seed=1)
            assert_identical(scheduler.matmul(a, b), a @ b)
            assert tensor_cores.passed(scheduler, use)


def test_the_longest_sums_of_the_largest_digits_do_not_overflow(tensor_cores):
    with tensor_cores.scheduler() as scheduler:
        a = np.full((2, 17_400), -0x80808080)
        assert_identical(scheduler.matmul(a, a.T.copy()), a @ a.T)
        assert tensor_cores.passed(scheduler, "int64")


def test_booleans_are_true_if_any_term_is(route):
    scheduler, random = route.scheduler(), np.random.default_rng(0)
    a, b = random.random((M, 512)) < 0.04, random.random((512, N)) < 0.04
    a[0], b[:, 0], b[:256, 1] = True, True, True  # counts of 512 and 256, whose low bytes are zero
    b[256:, 1] = False
    assert_identical(scheduler.matmul(a, b), a @ b)
    route.assert_ran(scheduler)
    assert_identical(scheduler.gemm(a, b, np.empty((M, N), "int32")), a.astype("int32") @ b)


@pytest.mark.parametrize(
    ("left", "right"),
    [("int8", "uint8"), ("bool", "int16"), ("uint32", "int8"), ("uint16", "uint64")],
)
def test_mixed_integers_widen_on_the_device(device_route, left, right):
    scheduler = device_route.scheduler()
    a = gaussian((M, K)) > 0 if left == "bool" else integers((M, K), left)
    b = integers((K, N), right)
    assert_identical(result := scheduler.matmul(a, b), a @ b)
    assert_traffic(scheduler, (a, b), result)


def test_a_genotype_matrix_goes_up_once_as_bytes(tensor_cores):
    g = np.random.default_rng(0).integers(0, 3, (300, 1000), "int8")
    c, expected = np.ones((300, 300), "int32"), g.astype("int32") @ g.T
    with tensor_cores.scheduler() as scheduler:
        assert_identical(scheduler.gemm(g, g.T, c, alpha=-2, beta=5), 5 - 2 * expected)
        assert_identical(scheduler.gemm(g, g.T, c), expected)
        assert tensor_cores.passed(scheduler, "int32")
        assert total(scheduler, "bytes_to_device") == g.nbytes


@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_integer_stacks_kept_operands_and_little_memory(route, dtype):
    scheduler = route.scheduler(2, memory_limit=256 << 10)
    a, b = integers((3, 90, K), dtype), integers((3, K, N), dtype, seed=1)
    assert_identical(scheduler.matmul(a, b), a @ b)
    assert all(x.peak_bytes <= 256 << 10 for x in scheduler.report.engines)
    with scheduler.keep(a[0]) as kept:
        assert_identical(scheduler.matmul(kept, b[0]), a[0] @ b[0])
    route.assert_ran(scheduler)


def test_integers_need_no_device_even_without_the_cpu():
    a = integers((100, 100), "int32")
    with hetmm.Scheduler([], use_cpu=False) as scheduler:
        assert_identical(scheduler.matmul(a, a), a @ a)
