"""A kept matrix that is written to gives the new product, or an error at the write."""

import numpy as np
import pytest
from routes import total
from support import launches, needed, whole_numbers

import hetmm

A, X = whole_numbers((60, 60)), whole_numbers((60, 4), seed=1)
ONE = np.ones((1, 1), "float32")


@pytest.fixture(scope="module")
def forced(device):
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        yield scheduler


def assert_holds(forced, kept, values):
    assert np.array_equal(kept @ X, values @ X)
    assert launches(forced)


@pytest.mark.parametrize(
    "view", [lambda a: a, np.transpose, np.flipud, lambda a: a.view(np.matrix)]
)
def test_the_array_is_read_only_until_it_is_released(forced, view):
    a = A.copy()
    given = view(a)
    with forced.keep(given) as kept:
        assert_holds(forced, kept, given)
        for array in a, given, given[2:]:
            with pytest.raises(ValueError, match="read-only"):
                array *= 2
        for scheduler in forced, hetmm.default_scheduler():
            with pytest.raises(ValueError, match="read-only while it is kept"):
                scheduler.gemm(A, A, a)
    a += 1
    given -= 1
    assert np.array_equal(a, A)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_it_is_writable_once_the_last_to_keep_it_is_gone(order):
    a = A.copy()
    part = a[:9]
    kept = dict(enumerate(map(hetmm.keep, (a, part, a))))
    for index in order:
        assert not (a.flags.writeable and kept.keys() & {0, 2})
        assert not (part.flags.writeable and 1 in kept)
        del kept[index]
    assert a.flags.writeable
    assert part.flags.writeable


def test_other_arrays_keep_their_flags():
    a, fixed = A.copy(), A.copy()
    fixed.flags.writeable = False
    with hetmm.keep(a[:30]), hetmm.keep(fixed):
        a[30:] = 0
    assert not fixed.flags.writeable


def in_a_batch(scheduler, out):
    batch = hetmm.Batch(scheduler)
    batch.add(ONE, 9 * ONE, out)
    batch.execute()


WRITES = {
    "batch": in_a_batch,
    "batch on numpy": lambda _, out: in_a_batch(None, out),
    "numpy": lambda _, out: hetmm.matmul(ONE, 9 * ONE, out),
    "numpy's gemm": lambda _, out: hetmm.gemm(ONE, ONE, out, alpha=9.0),
    "numpy's other types": lambda _, out: hetmm.matmul([[1]], [[9]], out),
    "plan": lambda forced, out: forced.gemm(ONE, ONE, out, alpha=9),
    "direct": lambda forced, out: forced.matmul(ONE, 9 * ONE, out),
    "tensor": lambda _, out: hetmm.gemm(ONE, 9 * ONE, memoryview(out)),
}


@pytest.mark.parametrize("write", WRITES)
def test_hetmms_own_write_through_an_earlier_view_is_seen(forced, write):
    a, spare = A.copy(), np.zeros((9, 60), "float32")
    entry = a[1:2, 1:2]
    with forced.keep(a) as kept:
        assert_holds(forced, kept, A)
        for _ in range(3):
            WRITES[write](forced, spare[1:2, 1:2])
        assert_holds(forced, kept, A)
        assert total(forced, "bytes_to_device") == X.nbytes
        WRITES[write](forced, entry)
        assert a[1, 1] == 9
        for uploaded_bytes in a.nbytes, 0:
            assert_holds(forced, kept, a)
            assert total(forced, "bytes_to_device") == X.nbytes + uploaded_bytes


def test_hetmms_own_write_to_its_file_is_seen(forced, tmp_path):
    np.save(path := tmp_path / "a.npy", A)
    with forced.keep(a := np.load(path, mmap_mode="r")) as kept:
        assert_holds(forced, kept, A)
        hetmm.matmul(ONE, 9 * ONE, np.load(path, mmap_mode="r+")[1:2, 1:2])
        assert_holds(forced, kept, a)


def test_hetmms_own_write_to_a_store_is_seen(forced, tmp_path):
    zarr = needed("zarr")
    zarr.save_array(path := str(tmp_path / "a.zarr"), A)
    with forced.keep(zarr.open(path, mode="r")) as kept:
        for uploaded_bytes in A.nbytes, 0:
            assert_holds(forced, kept, A)
            assert total(forced, "bytes_to_device") == X.nbytes + uploaded_bytes
        hetmm.matmul(A, A, zarr.open(path, mode="r+"))
        assert_holds(forced, kept, A @ A)


@pytest.mark.parametrize("kind", ["list", "buffer", "table", "dataset"])
def test_what_cannot_be_made_read_only_is_read_at_each_call(forced, kind, tmp_path):
    with needed("h5py").File(tmp_path / "a.h5", "w") as file:
        given = {
            "list": A.tolist,
            "buffer": lambda: memoryview(A.copy()),
            "table": lambda: needed("pandas").DataFrame(A.copy()),
            "dataset": lambda: file.create_dataset("a", data=A),
        }[kind]()
        with forced.keep(given) as kept:
            assert_holds(forced, kept, A)
            if kind == "list":
                given[1][1] = 9
            else:
                getattr(given, "iloc", given)[1, 1] = 9
            assert_holds(forced, kept, np.array(given))


def test_a_wholesale_change_by_any_route_is_seen(forced):
    whole = np.vstack([A, A])
    with forced.keep(whole[:60]) as kept:
        assert_holds(forced, kept, A)
        whole *= 2
        assert_holds(forced, kept, 2 * A)


def test_an_array_that_is_not_read_only_is_read_at_each_call(forced):
    lent, unlocked = np.from_dlpack(A.copy()), A.copy()
    for a in (lent, unlocked) if lent.flags.writeable else (unlocked,):
        with forced.keep(a) as kept:
            assert_holds(forced, kept, A)
            unlocked.flags.writeable = True
            a[1, 1] = 9
            assert_holds(forced, kept, a)
        assert a.flags.writeable


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_same_bytes_under_another_type_are_a_change(forced):
    a = abs(A).astype("float64")
    with forced.keep(a) as kept:
        assert_holds(forced, kept, a)
        a.dtype = "int64"
        np.testing.assert_allclose(kept @ abs(X), a @ abs(X))
