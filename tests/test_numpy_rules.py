"""Shapes, types and subclasses follow `numpy.matmul`."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numerics import LAYOUTS, assert_identical, laid_out
from routes import DEVICE_ROUTES, FLOATS, route_fixture, total
from support import Fragile, launches, whole_numbers

import hetmm

route = route_fixture()
device_route = route_fixture(DEVICE_ROUTES)


@pytest.fixture(params=["default", "forced"])
def scheduler(request, device):
    """One that hands small products to NumPy, and one that sends them to a device."""
    options = {"devices": [device], "use_cpu": False} if request.param == "forced" else {}
    with hetmm.Scheduler(**options) as made:
        yield made


def outcome(matmul, *arguments):
    try:
        result = matmul(*arguments)
    except ValueError:
        return ValueError
    return type(result), result.shape, result.tolist()


def test_shapes_are_accepted_and_refused_as_numpy_does():
    shapes = [(), (1,), (2,), (0,), (2, 2), (1, 2), (3, 2), (1, 2, 2), (3, 2, 2), (0, 2, 2)]
    with hetmm.Scheduler([], k0=0) as planned:
        for a, b, out in itertools.product(shapes, shapes, [None, *shapes]):
            if out == () and len(a) + len(b) > 2:
                continue  # NumPy then reads each row of a matrix as a vector in a stack
            ours, theirs = (
                outcome(matmul, np.ones(a), np.ones(b), None if out is None else np.zeros(out))
                for matmul in (planned.matmul, np.matmul)
            )
            assert ours == theirs, (a, b, out)


def test_vectors_and_stacks(route):
    scheduler = route.scheduler()
    for left, right in [
        ((7,), (7,)),
        ((7,), (3, 7, 5)),
        ((2, 3, 4, 7), (7,)),
        ((6, 4, 7), (6, 7, 5)),
        ((2, 1, 4, 7), (3, 7, 5)),
        ((1, 3, 1, 4, 7), (2, 1, 2, 7, 5)),
        ((500, 2, 3), (500, 3, 2)),
    ]:
        a, b = whole_numbers(left, seed=1), whole_numbers(right, seed=2)
        for layout in LAYOUTS:
            assert_identical(scheduler.matmul(laid_out(a, layout), laid_out(b, layout)), a @ b)
            route.assert_ran_fast(scheduler, "float32")


def test_every_pair_of_types_is_promoted_as_numpy_does(scheduler):
    a, b = abs(whole_numbers((4, 3), int, seed=1)), abs(whole_numbers((3, 5), int, seed=2))
    for left, right in itertools.product("?bBiqQefdgFDGO", repeat=2):
        x, y = a.astype(left), b.astype(right)
        assert_identical(scheduler.matmul(x, y), x @ y)


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_strides_byte_order_or_alignment(route, dtype):
    scheduler = route.scheduler()
    a, b = whole_numbers((35, 21), dtype, seed=1), whole_numbers((21, 19), dtype, seed=2)
    for left, right in zip(LAYOUTS, reversed(LAYOUTS), strict=True):
        assert_identical(scheduler.matmul(laid_out(a, left), laid_out(b, right)), a @ b)
        route.assert_ran_fast(scheduler, dtype)
    repeated = np.broadcast_to(a[0], a.shape)
    windows = np.lib.stride_tricks.sliding_window_view(b.ravel()[:30], 10)
    assert_identical(scheduler.matmul(repeated, windows), repeated @ windows)


def test_integers_are_exact_and_wrap(device):
    with hetmm.Scheduler([device], use_cpu=False, memory_limit=64 << 10) as scheduler:
        assert scheduler.matmul([[2**53 + 1]], [[1]]).item() == 2**53 + 1
        assert scheduler.matmul(np.int8([[100, 100]]), np.int8([[1], [1]])).item() == -56
        random = np.random.default_rng(0)
        for dtype in "bool", "int8", "uint16", "int64", "uint64":
            a, b = random.integers(0, 2**63, (2, 150, 150)).astype(dtype)
            assert_identical(scheduler.matmul(a, b), a @ b)
            assert launches(scheduler) > 0


def test_gemm_works_in_the_widest_of_its_three_types(scheduler):
    small, c = np.int8([[100, 100]]), np.ones((1, 1), "int32")
    assert scheduler.gemm(small, small.T, c, alpha=-2, beta=3).item() == -39997
    large = np.uint64([[2**53 + 1]])
    assert scheduler.gemm(large, np.uint64([[1]]), np.int64([[2]]), beta=1).item() == 2**53 + 3
    single = np.float32([[1 + 2**-20]])
    assert scheduler.gemm(single, single, np.zeros((1, 1))).item() == (1 + 2**-20) ** 2
    assert scheduler.gemm([[2.0]], [[3.0]], np.ones((1, 1), complex), beta=1j).item() == 6 + 1j


def test_a_broadcast_operand_is_uploaded_once(device_route):
    scheduler = device_route.scheduler()
    stack, matrix = whole_numbers((40, 8, 128), seed=1), whole_numbers((128, 96), seed=2)
    for b in matrix, matrix[np.newaxis], np.broadcast_to(matrix, (40, 128, 96)):
        assert_identical(scheduler.matmul(stack, b), stack @ matrix)
        assert total(scheduler, "bytes_to_device") == stack.nbytes + matrix.nbytes


def test_a_broadcast_operand_is_not_expanded(route):
    scheduler = route.scheduler()
    a, b = whole_numbers((30, 1, 1, 256), seed=1), whole_numbers((4, 256, 256), "int16", seed=2)
    scheduler.matmul(a, b)
    tracemalloc.start()
    result = scheduler.matmul(a, b)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_identical(result, a @ b)
    assert peak_bytes < 30 * b.nbytes / 3


def test_sequences(scheduler):
    for a, b in ([[1.5, 2]], ((3,), (4,))), ([1, 2], [3, 4]), (range(2), np.eye(2)), ([], []):
        assert_identical(scheduler.matmul(a, b), np.matmul(a, b))


class Tagged(np.ndarray):
    def __array_wrap__(self, array, context=None, return_scalar=False):
        wrapped = array.view(type(self))
        wrapped.made_by = context and context[0]
        return wrapped


class Senior(Tagged):
    __array_priority__ = 20


class Junior(Tagged):
    __array_priority__ = -20


class Wrapper:
    """No subclass, but it converts to an array and back."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return Wrapper(array)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_the_result_has_the_class_that_numpy_gives_it(scheduler, tmp_path):
    a = whole_numbers((6, 6))
    np.save(tmp_path / "a.npy", a)
    operands = [a, np.matrix(a), np.load(tmp_path / "a.npy", mmap_mode="r"), Wrapper(a)]
    operands += [a.view(kind) for kind in (Tagged, Senior, Junior)]
    for x, y in itertools.product(operands, repeat=2):
        result, expected = scheduler.matmul(x, y), np.matmul(x, y)
        assert type(result) is type(expected), (type(x), type(y))
        assert getattr(result, "made_by", None) is getattr(expected, "made_by", None)
        assert np.array_equal(result, a @ a)
    for x, y in (np.matrix(a), a[0]), (operands[2][0], a[0]), (a[0].view(Tagged), a[0]):
        assert_identical(scheduler.matmul(x, y), np.matmul(x, y))
    out = np.matrix(np.empty_like(a))
    assert scheduler.matmul(a, a, out) is out
    assert np.array_equal(out, a @ a)


def test_masked_arrays_get_numpys_answer(scheduler):
    a = np.ma.masked_less(whole_numbers((6, 6)), -2)
    result, expected = scheduler.matmul(a, a.data), np.matmul(a, a.data)
    assert_identical(result, expected)
    assert np.array_equal(result.mask, expected.mask)


def test_an_object_may_define_its_own_product(scheduler):
    class Own:
        def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
            return ufunc, inputs, keywords

    class Refuses:
        __array_ufunc__ = None

    own, a = Own(), np.eye(2)
    for arguments in (own, a), (a, own), (a, a, own), (scheduler.keep(a), own):
        ufunc, inputs, keywords = scheduler.matmul(*arguments)
        assert ufunc is np.matmul
        assert all(x is own or x is a for x in (*inputs, *keywords.get("out", ())))
    with pytest.raises(TypeError):
        scheduler.matmul(a, Refuses())


@pytest.mark.parametrize(
    ("given", "asked"),
    [("int8", "float32"), ("float32", "float64"), ("float64", "float32"), ("int16", "complex64")],
)
def test_dtype_is_the_type_of_the_sums_and_of_the_result(given, asked, device):
    a, b = 40 * whole_numbers((70, 90), given), whole_numbers((90, 50), given, 1)
    expected = np.matmul(a, b, dtype=asked)
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, scheduler.keep(b) as kept:
        scheduler.matmul(a, kept)  # its blocks are now on the device in another type
        for right in b, kept, Fragile(b):
            found = scheduler.matmul(a, right, dtype=asked)
            assert found.dtype == asked
            np.testing.assert_array_equal(found, expected)
            assert launches(scheduler)


@pytest.mark.parametrize("n", [3, 300])
def test_dtype_widens_integers_and_is_refused_where_numpy_refuses_it(n):
    a = np.full((n, n), 100, "int8")
    assert (hetmm.matmul(a, a, dtype="int64") == 10000 * n).all()
    with pytest.raises(TypeError, match="same_kind"):
        hetmm.matmul(a * 1.0, a, dtype="int64")
    with pytest.raises(TypeError, match="same_kind"):
        hetmm.matmul(a, a, np.empty((n, n), "int64"), dtype="float32")
