"""Operands as users hold them: other libraries' arrays, tables, and packed or masked stores."""

import array
import pickle

import numpy as np
import pytest
from numerics import assert_identical
from routes import route_fixture, total
from support import Fragile, needed, whole_numbers

import hetmm
from hetmm.batch import Batch

route = route_fixture(("blas", "staged"))

A, B = whole_numbers((12, 9), seed=1), whole_numbers((9, 7), seed=2)


class Capsule:
    """DLPack and nothing else."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class Tensor(Capsule):
    """What NumPy sees of PyTorch's."""

    __array_priority__, dtype, requires_grad = 1000, "torch.float32", False

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad:
            raise RuntimeError("requires grad")
        return self.values

    def __array_wrap__(self, values):
        return Tensor(values)


class Immutable(Tensor):
    """What NumPy sees of JAX's: it looks like a store, but slicing it is slow."""

    __array_wrap__ = property()

    def __init__(self, values):
        self.values, self.shape, self.dtype = values.copy(), values.shape, values.dtype
        self.values.flags.writeable = False

    def __getitem__(self, index):
        raise AssertionError("sliced")

    __setitem__ = __getitem__


class Sparse:
    shape, dtype, nnz = (9, 7), np.dtype("float32"), 0

    def __getitem__(self, index):
        return self


@pytest.mark.parametrize("kind", [Capsule, Tensor, Immutable, memoryview])
def test_arrays_in_memory_reach_the_engines(route, kind):
    scheduler = route.scheduler()
    result = scheduler.matmul(kind(A), kind(B))
    route.assert_ran(scheduler)
    assert type(result) is (Tensor if kind is Tensor else np.ndarray)
    assert_identical(np.asarray(result), A @ B)
    assert_identical(np.asarray(hetmm.matmul(A, kind(B))), A @ B)


@pytest.mark.parametrize("kind", [Capsule, Tensor, memoryview])
def test_a_batch_views_them_without_a_copy(kind):
    a, batch = np.zeros_like(A), Batch()
    result = batch.add(kind(a), kind(B))
    a[...] = A
    batch.execute()
    assert_identical(result, A @ B)


def test_gemm_writes_into_other_libraries_memory(route):
    scheduler = route.scheduler()
    for kind in Tensor, memoryview:
        c = kind(values := np.ones((12, 7), "float32"))
        assert scheduler.gemm(A, B, c, beta=2) is c
        assert_identical(values, A @ B + 2)
        route.assert_ran(scheduler)
    c = array.array("f", [0] * 12)
    assert list(scheduler.gemm(A, B[:, 0], c)) == list(A @ B[:, 0])


def test_what_numpy_refuses_is_refused():
    tracked = Tensor(A)
    tracked.requires_grad = True
    with pytest.raises(RuntimeError, match="requires grad"):
        hetmm.matmul(tracked, B)
    with pytest.raises(TypeError, match="out must be an array"):
        hetmm.matmul(A, B, Tensor(A @ B))
    with pytest.raises(ValueError, match="c is read-only"):
        hetmm.gemm(A, B, Immutable(A @ B))


def test_tables_come_back_as_pandas_returns_them(route):
    pandas, scheduler = needed("pandas"), route.scheduler()
    inner = list("abcdefghi")
    left = pandas.DataFrame(A, range(5, 17), inner)
    right = pandas.DataFrame(B, inner, list("tuvwxyz"))
    for a in left, left.astype({"a": "int64"}), left.iloc[0], A, A[0]:
        for b in right, right[::-1], right["t"][::-1], B, B[:, 0]:
            result, expected = scheduler.matmul(a, b), np.matmul(a, b)
            route.assert_ran(scheduler)
            assert type(result) is type(expected)
            if isinstance(expected, pandas.DataFrame):
                pandas.testing.assert_frame_equal(result, expected)
            elif isinstance(expected, pandas.Series):
                pandas.testing.assert_series_equal(result, expected)
            else:
                assert_identical(result, expected)
    with pytest.raises(ValueError, match="not aligned"):
        scheduler.matmul(left, right.reset_index(drop=True))
    assert_identical(scheduler.matmul(scheduler.keep(left), B), A @ B)
    batch = Batch(scheduler)
    result = batch.add(left, right[::-1])
    batch.execute()
    assert_identical(result, A @ B)


@pytest.fixture
def packed(tmp_path):
    """Makes netCDF variables that declare int16, and whose slices are float64."""
    with needed("netCDF4").Dataset(tmp_path / "packed.nc", "w") as file:
        file.createDimension("n", 64)

        def make(name):
            variable = file.createVariable(name, "i2", ("n", "n"), chunksizes=(20, 30))
            variable.scale_factor = 0.25
            variable[:] = np.full((64, 64), 0.75)
            return variable

        yield make


def test_a_stores_type_is_that_of_its_slices(route, packed):
    x, c = packed("x"), packed("c")
    for scheduler in hetmm.default_scheduler(), route.scheduler():
        assert_identical(scheduler.matmul(x, x), np.full((64, 64), 36.0))
        assert (scheduler.matmul(x, x, c)[:] == 36).all()
        assert (scheduler.gemm(x, x, c, alpha=0.125, beta=0.5)[:] == 22.5).all()
    route.assert_ran(scheduler)
    with pytest.raises(TypeError, match="Cannot cast"):
        scheduler.matmul(x, x, np.zeros((64, 64), "int16"))


def test_a_table_beside_a_store_a_kept_operand_or_out(route, packed):
    pandas, scheduler, x = needed("pandas"), route.scheduler(), packed("x")
    table = pandas.DataFrame(whole_numbers((64, 64)), range(1, 65), range(2, 66))
    values, out = np.asarray(x[:]), np.empty((64, 64))
    for other in x, scheduler.keep(values), scheduler.keep(x).T, values:
        for given in None, out:
            pandas.testing.assert_frame_equal(scheduler.matmul(table, other, given), table @ values)
            route.assert_ran(scheduler)
            pandas.testing.assert_frame_equal(scheduler.matmul(other, table, given), values @ table)
            route.assert_ran(scheduler)
    assert np.array_equal(out, values @ table)
    assert np.array_equal(scheduler.matmul(table, x, packed("c"))[:], table @ values)
    x[3, 3] = np.ma.masked
    with pytest.raises(TypeError, match="masked entries"):
        scheduler.matmul(table, x)


def test_a_kept_store_beside_an_operand_that_numpy_must_take(packed):
    x, other = packed("x"), np.ma.array(whole_numbers((64, 64)))
    x[0] = 1
    result = hetmm.matmul(hetmm.keep(x).T, other)
    assert isinstance(result, np.ma.MaskedArray)
    assert np.array_equal(result, x[:].data.T @ other.data)


def test_a_packed_variable_with_no_records_has_its_slices_type(packed):
    file = packed("x").group()
    file.createDimension("time", None)
    empty = file.createVariable("empty", "i2", ("time", "n"))
    empty.scale_factor = 0.25
    assert_identical(hetmm.matmul(np.ones((2, 0), "int16"), empty), np.zeros((2, 64)))


def test_slices_that_change_their_type_are_not_cast_unsafely(route):
    class Fickle:
        shape, dtype = (9, 7), np.dtype("int16")

        def __getitem__(self, index):
            return B[index] / 2 if B[index].size > 1 else B[index].astype("int16")

    with pytest.raises(TypeError, match="Fickle are both int16 and float32"):
        route.scheduler().matmul(A, Fickle())


def test_a_store_that_forwards_its_attributes_is_still_sliced():
    class Doubled:
        def __getattr__(self, name):
            return getattr(B, name)

        def __getitem__(self, index):
            return 2 * B[index]

    assert_identical(hetmm.matmul(A, Doubled()), 2 * A @ B)


def test_masked_entries_and_sparse_matrices_are_refused_by_name(route, packed):
    scheduler, x = route.scheduler(), packed("x")
    x[40, 40] = np.ma.masked
    with pytest.raises(TypeError, match="MaskedArray"):
        scheduler.matmul(x, x)
    with pytest.raises(TypeError, match="sparse Sparse"):
        scheduler.matmul(A, Sparse())


class Masking:
    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_less(A, 0)


@pytest.mark.parametrize(
    "masked",
    [
        np.ma.masked_less(A, 0),
        list(np.ma.masked_less(A, 0)),
        [tuple(Masking().__array__())],
        Masking(),
    ],
    ids=["array", "rows", "nested", "converted"],
)
def test_no_mask_is_dropped(masked):
    c = np.zeros((*np.shape(masked)[:-1], 7), "float32")
    for call in [
        lambda: hetmm.gemm(masked, B, c),
        lambda: hetmm.gemm(B.T[:, :1], masked, c),
        lambda: hetmm.keep(masked),
        lambda: Batch().add(masked, B),
        lambda: needed("hetmm.dask").matmul(masked, B),
    ]:
        with pytest.raises(TypeError, match="MaskedArray"):
            call()
    assert not c.any()


def test_matmul_drops_no_mask_in_a_list():
    with pytest.raises(TypeError, match="masked entries"):
        hetmm.matmul(list(np.ma.masked_less(A, 0)), B)


def test_no_result_is_written_beneath_a_mask():
    c = np.ma.masked_less(A @ B, 0)
    for beta in 0, 1:
        with pytest.raises(TypeError, match="masked entries"):
            hetmm.gemm(-A, B, c, beta=beta)
    with pytest.raises(TypeError, match="masked entries"):
        Batch().add(-A, B, c)
    assert_identical(c.data, A @ B)
    c.mask = False
    assert hetmm.gemm(np.ma.array(-A), B, c) is c
    assert_identical(c.data, -A @ B)


def test_dask_refuses_masked_and_sparse_chunks_before_any_work():
    da, product = needed("dask.array"), needed("hetmm.dask")
    masked = da.from_array(np.ma.masked_less(B, 0), 4, asarray=False)
    with pytest.raises(TypeError, match="chunks of type MaskedArray"):
        product.matmul(A, masked)
    with pytest.raises(TypeError, match="MaskedArray"):
        hetmm.gemm(A, masked, A @ B)
    with pytest.raises(TypeError, match="Sparse"):
        product.matmul(A, Sparse())


def test_dask_takes_what_matmul_takes(packed):
    product, x = needed("hetmm.dask"), packed("x")
    assert_identical(product.matmul(x, x).compute(), np.full((64, 64), 36.0))
    assert_identical(product.matmul(Tensor(A), Capsule(B)).compute(), A @ B)
    x[40, 40] = np.ma.masked
    with pytest.raises(TypeError, match="MaskedArray"):
        # A threaded run would raise with a read still going, and the file is about to close.
        product.matmul(x, x).compute(scheduler="synchronous")


def test_dask_reads_one_store_at_a_time():
    lazy = needed("hetmm.dask").matmul(Fragile(A), Fragile(B))
    assert_identical(lazy.compute(num_workers=2), A @ B)


def test_dask_leaves_a_memory_map_on_disk(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "float32", (600, 500))
    view = mapped[::-2, 3:]
    needed("dask")
    lazy = needed("hetmm.dask").matmul(view.T, view)
    sent = pickle.dumps(lazy)
    assert len(sent) < view.nbytes / 20
    mapped[...] = whole_numbers(mapped.shape)
    for each in lazy, pickle.loads(sent):
        assert np.array_equal(each.compute(), view.T @ view)


def test_a_stack_times_one_matrix_is_one_product(route):
    scheduler, stack, matrix = route.scheduler(), whole_numbers((5, 40, 1, 48)), B[:1].repeat(48, 0)
    fields = "launches", "bytes_to_device", "bytes_from_device", "peak_bytes"
    scheduler.matmul(stack.reshape(200, 48), matrix)
    flat = [total(scheduler, field) for field in fields]
    for a, b in (stack, matrix), (stack, matrix[None]), (matrix.T, stack.swapaxes(2, 3)):
        assert_identical(scheduler.matmul(a, b), a @ b)
        assert [total(scheduler, field) for field in fields] == flat
        route.assert_ran(scheduler)
    assert_identical(scheduler.matmul(stack[:, :30], matrix), stack[:, :30] @ matrix)
