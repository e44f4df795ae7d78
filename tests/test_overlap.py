"""A result that reaches an operand's bytes by another route."""

import itertools
import mmap
import os
import sys

import numpy as np
import pytest
from routes import route_fixture
from support import needed, whole_numbers

import hetmm
from hetmm.batch import Batch
from hetmm.operands import maps

route = route_fixture(("blas", "staged"))

X = whole_numbers((40, 40))


class View:
    def __init__(self, inner):
        self.parts, self.shape, self.dtype = [inner], inner.shape, inner.dtype

    def __getitem__(self, index):
        return self.parts[0][index]

    def __setitem__(self, index, block):
        self.parts[0][index] = block


def virtual(file, name, path, member):
    h5py = needed("h5py")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(path, member, X.shape)
    return file.create_virtual_dataset(name, layout)


@pytest.fixture
def files(tmp_path):
    h5py = needed("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as first, h5py.File(tmp_path / "b.h5", "w") as second:
        yield first, second


def test_views_of_a_dataset(route, files):
    (file, other), scheduler = files, route.scheduler(recursion_point=20)
    out = file.create_dataset("x", data=X)
    file.flush()
    for a in [
        out.astype("f8"),
        View(out),
        virtual(file, "near", ".", "x"),
        virtual(other, "far", "a.h5", "x"),
        virtual(other, "nested", "a.h5", "near"),
        needed("dask.array").from_array(out, 20) * 1,
    ]:
        out[...] = X
        assert np.array_equal(scheduler.gemm(a, a, out)[...], X @ X)
        route.assert_ran(scheduler)
    out[...] = X
    assert np.array_equal(scheduler.matmul(out, out, file["near"])[...], X @ X)


def test_a_dataset_and_a_map_of_its_bytes(route, files):
    scheduler, a = route.scheduler(recursion_point=20), files[0].create_dataset("x", data=X)
    files[0].flush()
    out = np.memmap(files[0].filename, X.dtype, "r+", a.id.get_offset(), X.shape)
    assert np.array_equal(scheduler.matmul(a, a, out), X @ X)
    route.assert_ran(scheduler)


def test_a_netcdf_file_whose_name_is_reused(tmp_path):
    netcdf, path = needed("netCDF4"), tmp_path / "x.nc"
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("n", len(X))
        file.createVariable("x", X.dtype, ("n", "n"))[:] = X
    with netcdf.Dataset(path, "r+") as first:
        path.rename(moved := tmp_path / "moved.nc")
        path.touch()
        with netcdf.Dataset(moved, "r+") as second:
            hetmm.Scheduler([], recursion_point=20).matmul(first["x"], first["x"], second["x"])
            assert np.array_equal(second["x"][:], X @ X)


def test_stores_around_an_array(route):
    scheduler = route.scheduler(recursion_point=20)
    for operand, result in (View, np.asarray), (np.asarray, View), (View, View):
        x = X.copy()
        scheduler.matmul(operand(x), operand(x), result(x))
        assert np.array_equal(x, X @ X)
        route.assert_ran(scheduler)


def test_what_is_apart_needs_no_temporary(files, monkeypatch, tmp_path):
    file, other = files
    a, out = (file.create_dataset(name, data=X) for name in "ac")
    operands = a, a.astype("f4"), View(a), virtual(other, "far", "a.h5", "a")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    for each in operands:
        assert np.array_equal(hetmm.matmul(each, each, out)[...], X @ X)


def raw_map(path):
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), X.dtype).reshape(X.shape)


def named_map(path):
    return np.memmap(path, X.dtype, "r+", shape=X.shape)


def map_in_a_tensor(path):
    return np.from_dlpack(named_map(path))


def map_whose_name_is_reused(path):
    os.link(path, other := path.with_name("other"))
    mapped = named_map(other)
    other.unlink()
    X.tofile(other)
    return mapped


@pytest.fixture(params=["query", "table", "names"])
def system(request, monkeypatch):
    """What tells of maps: Linux from 6.11, an older Linux, or only Python, as on other systems."""
    if request.param == "table":
        monkeypatch.setattr(maps, "_PROCMAP_QUERY", 0)
    elif request.param == "names":
        monkeypatch.setattr(maps, "_TABLE", "/proc/self/missing")
    return request.param


PLAIN_PAIRS = list(itertools.product([named_map, raw_map], repeat=2))
DISGUISED_PAIRS = [
    *itertools.permutations([named_map, map_in_a_tensor]),
    *itertools.permutations([named_map, map_whose_name_is_reused]),
    (map_in_a_tensor, map_in_a_tensor),
]


@pytest.mark.parametrize(
    ("system", "first", "second"),
    [("names", *pair) for pair in PLAIN_PAIRS]
    + [(system, *pair) for system in ("query", "table") for pair in PLAIN_PAIRS + DISGUISED_PAIRS],
    indirect=["system"],
)
def test_a_file_mapped_twice(route, tmp_path, system, first, second):
    path = tmp_path / "x"
    for scheduler in hetmm.default_scheduler(), route.scheduler(recursion_point=20):
        for each in tmp_path.iterdir():
            each.unlink()
        X.tofile(path)
        a, out = first(path), second(path)
        assert np.array_equal(scheduler.matmul(a, X, out), X @ X)
        out[...] = X
        batch = Batch(scheduler)
        before = batch.add(a, X[:, :5])
        batch.add(a, X, out)
        after = batch.add(a, X[:, :5])
        batch.execute()
        assert np.array_equal(out, X @ X)
        assert np.array_equal(before, X @ X[:, :5])
        assert np.array_equal(after, X @ X @ X[:, :5])
    route.assert_ran(scheduler)


def test_maps_that_are_apart_need_no_temporary(tmp_path, monkeypatch, system):
    class Anonymous(mmap.mmap):
        def size(self):
            """As from Python 3.15."""
            return len(self)

    def anonymous(flags):
        return np.frombuffer(Anonymous(-1, X.nbytes, flags), X.dtype).reshape(X.shape)

    np.stack([X, X]).tofile(both := tmp_path / "both")
    pairs = [[np.memmap(both, X.dtype, "r+", start, X.shape) for start in (0, X.nbytes)]]
    if system != "names":
        for name in "ab":
            X.tofile(tmp_path / name)
        pairs += [[raw_map(tmp_path / name) for name in "ab"]]
        pairs += [[anonymous(x), anonymous(x)] for x in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    for a, out in pairs:
        a[...] = X
        assert np.array_equal(hetmm.Scheduler([], k0=0).matmul(a, a, out), X @ X)


def test_an_interrupted_batch_applies_no_product_twice():
    shift, refusals = np.roll(np.eye(40, dtype="float32"), 1, axis=0), []
    for stop in itertools.count():
        x, batch, lines = X.copy(), Batch(), itertools.count()
        for _ in range(2):
            batch.add(x, shift, x)

        def interrupt(frame, event, _, lines=lines, stop=stop):
            if frame.f_globals["__name__"] != "hetmm.batch":
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            batch.execute()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        try:
            batch.execute()
        except RuntimeError as error:
            refusals.append(str(error))
        else:
            assert np.array_equal(x, X @ shift @ shift)
    assert len(refusals) == 2
    assert all(text.startswith("product 0 of") for text in refusals)
