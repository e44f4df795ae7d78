"""A result that reaches an operand's bytes by another route."""

import itertools
import mmap
import sys

import numpy as np
import pytest
from routes import route_fixture
from support import needed, whole_numbers

import hetmm
from hetmm.batch import Batch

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


@pytest.mark.parametrize("second", [named_map, raw_map])
@pytest.mark.parametrize("first", [named_map, raw_map])
def test_a_file_mapped_twice(route, tmp_path, first, second):
    path = tmp_path / "x"
    for scheduler in hetmm.default_scheduler(), route.scheduler(recursion_point=20):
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
