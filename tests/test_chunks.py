"""How often a store is sliced, and where."""

import zipfile

import numpy as np
import pytest
from routes import route_fixture
from support import needed, whole_numbers

import hetmm

route = route_fixture(("blas", "staged"))


class Counted:
    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads, self.writes, self.written = [], [], np.zeros(array.shape, int)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.array[index].copy()

    def __setitem__(self, index, block):
        self.writes.append(index)
        self.written[index] += 1
        self.array[index] = block

    def follows_chunks(self, indices):
        return all(
            span.start % edge == 0 and (span.stop % edge == 0 or span.stop == length)
            for index in indices
            for span, edge, length in zip(index, self.chunks, self.shape, strict=True)
        )


@pytest.mark.parametrize("limit", [None, 256 << 10])
@pytest.mark.parametrize("chunks", [(70, 110), (500, 9), (9, 500)])
def test_each_chunk_is_written_once_and_whole(route, chunks, limit):
    scheduler = route.scheduler(2, memory_limit=limit, recursion_point=130)
    x = whole_numbers((500, 16))
    for b, beta in (x.T, 0), (x.T + 1, 2):
        out = Counted(np.ones((500, 500), "float32"), chunks)
        scheduler.gemm(x, b, out, beta=beta)
        route.assert_ran(scheduler)
        assert np.array_equal(out.array, x @ b + beta)
        assert (out.written == 1).all()
        assert out.follows_chunks(out.writes)
        assert bool(out.reads) == bool(beta)


def test_a_chunk_larger_than_the_limit_is_written_in_pieces(route):
    x, out = whole_numbers((400, 16)), Counted(np.ones((400, 400), "float32"), (400, 400))
    route.scheduler(memory_limit=256 << 10).matmul(x, x.T, out)
    assert np.array_equal(out.array, x @ x.T)
    assert (out.written == 1).all()
    assert max(out.array[index].nbytes for index in out.writes) <= 256 << 10


def test_a_zipped_zarr_array_gets_one_member_for_each_chunk(route, tmp_path):
    zarr, x, scheduler = needed("zarr"), whole_numbers((1500, 16)), route.scheduler()
    with zarr.storage.ZipStore(tmp_path / "c.zip", mode="w") as store:
        out = zarr.create((1500, 1500), chunks=(500, 500), dtype="float32", store=store)
        assert np.array_equal(scheduler.matmul(x, x.T, out)[...], x @ x.T)
    route.assert_ran(scheduler)
    with zipfile.ZipFile(tmp_path / "c.zip") as archive:
        assert sum(name[-1].isdigit() for name in archive.namelist()) == 9


def test_a_store_may_keep_the_chunks_that_it_is_given(route):
    scheduler, x = route.scheduler(recursion_point=70), whole_numbers((200, 8))
    out = needed("zarr").create_array(
        {}, shape=(200, 200), chunks=(50, 50), dtype="float32", compressors=None
    )
    assert np.array_equal(scheduler.matmul(x, x.T + 1, out)[...], x @ (x.T + 1))
    route.assert_ran(scheduler)


def test_reads_follow_chunks(route):
    scheduler, b = route.scheduler(recursion_point=40), whole_numbers((90, 80))
    a = Counted(whole_numbers((100, 90), seed=1), (50, 45))
    assert np.array_equal(scheduler.matmul(a, b), a.array @ b)
    route.assert_ran(scheduler)
    assert a.follows_chunks(a.reads)
    assert len(a.reads) <= 10


@pytest.mark.parametrize(
    ("left", "right"), [((2000,), ()), ((20, 7, 9), (7, 1)), ((5, 1, 30), (5, 11, 1))]
)
def test_a_slice_spans_many_small_matrices(route, left, right):
    a, b = Counted(whole_numbers((*left, 8, 8))), Counted(whole_numbers((*right, 8, 8), seed=1))
    expected, scheduler = a.array @ b.array, route.scheduler()
    out = Counted(np.zeros_like(expected))
    scheduler.matmul(a, b, out)
    route.assert_ran(scheduler)
    assert np.array_equal(out.array, expected)
    assert (out.written == 1).all()
    assert max(len(a.reads), len(b.reads), len(out.writes)) < expected.size / 64 / 20


@pytest.mark.parametrize("chunks", [None, (2, 3, 3)])
def test_zero_products_fill_a_stack(tmp_path, chunks):
    with needed("h5py").File(tmp_path / "c.h5", "w") as file:
        c, x = file.create_dataset("c", (3, 4, 4), "f8", chunks=chunks), np.ones((3, 4, 4))
        for a, b, alpha in (x, x, 0), (x[..., :0], x[:, :0], 1):
            c[...] = np.nan
            assert (hetmm.gemm(a, b, c, alpha=alpha)[...] == 0).all()


def test_a_write_only_store_may_consult_an_operand(route, monkeypatch, tmp_path):
    class RowSums:
        shape, dtype = (300, 300), np.dtype("float32")

        def __init__(self, points):
            self.points, self.sums = points, np.zeros(300)

        def __setitem__(self, index, block):
            self.sums[index[0]] += block.sum(axis=1)

    scheduler, x = route.scheduler(2, recursion_point=100), whole_numbers((300, 8))
    scheduler.matmul(x, x.T)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert np.array_equal(scheduler.matmul(x, x.T, RowSums(x)).sums, (x @ x.T).sum(axis=1))
    route.assert_ran(scheduler)
    with pytest.raises(TypeError, match="RowSums cannot be read"):
        scheduler.gemm(x, x.T, RowSums(x), beta=1)
