"""Memory maps, HDF5 datasets and Zarr arrays as operands and results, never read whole."""

import itertools
import threading
import time

import numpy as np
import pytest
from numerics import assert_identical
from routes import FLOATS, route_fixture
from support import needed, whole_numbers

import hetmm

route = route_fixture(("blas", "staged"))


class Files:
    """Makes stores of one kind, and opens them again."""

    def __init__(self, kind, folder):
        self._kind, self._folder, self._numbers = kind, folder, itertools.count()
        self._library = needed(kind)

    def make(self, values, name=None):
        path = self._folder / (name or str(next(self._numbers)))
        shape, dtype = values.shape, values.dtype
        if self._kind == "numpy":
            store = np.lib.format.open_memmap(path, "w+", dtype, shape)
        elif self._kind == "h5py":
            store = self._library.File(path, "w").create_dataset("x", shape, dtype)
        else:
            chunks = tuple(min(length, 50) for length in shape)
            store = self._library.open(str(path), mode="w", shape=shape, dtype=dtype, chunks=chunks)
        store[...] = values
        return store

    def reopen(self, name):
        """By another spelling of its path."""
        path = f"{self._folder}/../{self._folder.name}/{name}"
        if self._kind == "numpy":
            return np.load(path, mmap_mode="r")
        if self._kind == "h5py":
            return self._library.File(path, "r+")["x"]
        return self._library.open(path, mode="r")


@pytest.fixture(params=["numpy", "h5py", "zarr"])
def files(request, tmp_path):
    return Files(request.param, tmp_path)


class Watched:
    """The least that a store must offer. It notes the largest slice, and allows one at a time."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.largest_read = self.largest_write = 0
        self._busy = threading.Lock()

    def __getitem__(self, index):
        self.largest_read = max(self.largest_read, self.array[index].size)
        return self._alone(self.array[index].copy)

    def __setitem__(self, index, values):
        self.largest_write = max(self.largest_write, self.array[index].size)
        self._alone(lambda: self.array.__setitem__(index, values))

    def _alone(self, action):
        assert self._busy.acquire(blocking=False), "two threads are in the store"
        time.sleep(0.001)
        result = action()
        self._busy.release()
        return result


def test_operands_and_results(route, files):
    scheduler = route.scheduler(2, recursion_point=40)
    a, b = whole_numbers((70, 45), seed=1), whole_numbers((45, 60), seed=2)
    x, y, out = map(files.make, (a, b, np.full((70, 60), np.nan, "float32")))
    assert_identical(scheduler.matmul(x, y), a @ b)
    assert scheduler.matmul(x, y, out) is out
    assert np.array_equal(out[...], a @ b)
    assert scheduler.gemm(x, b, out, alpha=3, beta=-1) is out
    assert np.array_equal(out[...], 2 * a @ b)
    kept = scheduler.keep(x)
    assert_identical(scheduler.matmul(kept.T, kept), a.T @ a)
    route.assert_ran_fast(scheduler, "float32")


def test_every_type_at_default_settings(files):
    for dtype in *FLOATS, ">f4", "int8", "uint64", "bool":
        a, b = whole_numbers((20, 30), dtype, seed=1), whole_numbers((30, 10), dtype, seed=2)
        x, y, out = map(files.make, (a, b, np.zeros((20, 10), dtype)))
        assert np.array_equal(hetmm.matmul(x, y, out)[...], a @ b)


def test_vectors_and_stacks(route, files):
    scheduler = route.scheduler()
    for left, right in [
        ((9,), (9, 5)),
        ((4, 9), (9,)),
        ((3, 4, 9), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 1, 4, 9), (3, 9, 5)),
        ((9,), (9,)),
    ]:
        a, b = whole_numbers(left, seed=1), whole_numbers(right, seed=2)
        x, y, c = map(files.make, (a, b, np.ones(np.shape(a @ b), "float32")))
        assert np.array_equal(scheduler.gemm(x, y, c, beta=2)[...], a @ b + 2)
        assert_identical(scheduler.matmul(x, y), a @ b)
        route.assert_ran(scheduler)


def test_a_big_endian_file(route, files):
    scheduler, a = route.scheduler(), files.make(np.array([[0, 1], [2, 3]], ">f4"))
    assert_identical(scheduler.matmul(a, a), np.float32([[2, 3], [6, 11]]))
    route.assert_ran(scheduler)


def test_one_store_opened_twice_may_be_operand_and_result(route, files):
    scheduler, a = route.scheduler(recursion_point=20), whole_numbers((40, 40))
    out = files.make(a, "twice")
    again = files.reopen("twice")
    assert np.array_equal(scheduler.gemm(again, again, out, beta=1)[...], a @ a + a)
    route.assert_ran(scheduler)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_no_slice_is_larger_than_the_memory_limit(route, dtype):
    limit = 512 << 10
    scheduler, long = route.scheduler(2, memory_limit=limit), 2 * limit // np.dtype(dtype).itemsize
    for left, right in [
        ((long // 500, 500), (500,)),
        ((500,), (500, long // 500)),
        ((long // 100, 8), (8, 100)),
        ((long,), (long,)),
    ]:
        a, b = whole_numbers(left, dtype, seed=1), whole_numbers(right, dtype, seed=2)
        x, y, out = stores = [Watched(each) for each in (a, b, np.zeros(np.shape(a @ b), dtype))]
        scheduler.matmul(x, y, out)
        assert np.array_equal(out.array, a @ b)
        assert out.largest_read == 0
        assert max(max(s.largest_read, s.largest_write) for s in stores) * a.itemsize <= limit


def test_alpha_zero_reads_no_operand(route):
    a, b, c = (Watched(np.ones((4, 4))) for _ in range(3))
    route.scheduler().gemm(a, b, c, alpha=0, beta=2)
    assert (c.array == 2).all()
    assert a.largest_read == b.largest_read == 0


def test_a_stores_own_error_reaches_the_caller(route):
    class Unreadable(Watched):
        def __getitem__(self, index):
            raise OSError("bad sector")

    class Unwritable(Watched):
        def __setitem__(self, index, values):
            raise OSError("disk full")

    scheduler, a = route.scheduler(), whole_numbers((8, 8))
    with pytest.raises(OSError, match="bad sector"):
        scheduler.matmul(Unreadable(a), a)
    with pytest.raises(OSError, match="disk full"):
        scheduler.matmul(a, a, Unwritable(a.copy()))
    assert_identical(scheduler.matmul(a, a), a @ a)
    route.assert_ran(scheduler)
