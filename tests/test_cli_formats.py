"""`hetmm multiply` on .npz, HDF5 and Zarr, with its transposes and types."""

import itertools
import os
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from array_files import (
    CONTAINERS,
    FORMATS,
    A,
    B,
    assert_equal,
    assert_refused,
    h5py,
    load,
    multiply,
    save,
    zarr,
)
from command_line import hetmm_command
from support import whole_numbers

import hetmm


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("source", "result"), list(itertools.product(FORMATS, FORMATS)))
def test_any_format_to_any_other(source, result):
    save(f"a.{source}", x=A.astype(">f4"))
    save(f"b.{source}", y=B)
    for _ in range(2):  # the second replaces the first
        multiply(f"a.{source} b.{source} -o c.{result}")
        assert_equal(load(f"c.{result}"), A @ B)


@pytest.mark.parametrize("suffix", FORMATS)
def test_gram_matrices_from_one_file_on_a_device(suffix, device):
    x, flags = f"x.{suffix}", f"-o c.{suffix} --devices {device} --no-cpu"
    save(x, x=A.astype("int8"))
    for side, gram in ("a", A.T @ A), ("b", A @ A.T):
        outcome = multiply(f"{x} {x} --transpose-{side} --dtype float32 {flags}")
        assert hetmm.devices()[device].name in outcome.out
        assert_equal(load(f"c.{suffix}"), gram)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("side", "ab")
def test_a_gram_matrix_is_computed_as_one_triangle(suffix, side, device, monkeypatch):
    x, reports = whole_numbers((2, 90, 90)), []
    monkeypatch.setattr("hetmm.cli.multiply.format_engines", reports.append)
    save(f"x.{suffix}", x=x)
    multiply(f"x.{suffix} x.{suffix} --transpose-{side} -o c.npy --devices {device} --no-cpu")
    assert_equal(load("c.npy"), x.swapaxes(1, 2) @ x if side == "a" else x @ x.swapaxes(1, 2))
    [engine] = reports[0].engines
    assert engine.launches
    assert engine.flops < 0.6 * 2 * x.size * 90


@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize(
    ("left", "right"),
    [((7,), (7,)), ((7,), (2, 3, 7)), ((4, 1, 7, 5), (2, 3, 7)), ((0, 5), (3, 0)), ((7, 0), (7,))],
)
def test_transposed_vectors_stacks_and_empty_arrays(suffix, left, right):
    a, b = whole_numbers(left, "int32"), whole_numbers(right, "complex64", seed=1)
    save(f"x.{suffix}", a=a, b=b)
    multiply(f"x.{suffix}:a x.{suffix}:b -o c.{suffix} --transpose-a --transpose-b")
    a, b = (x.swapaxes(-1, -2) if x.ndim > 1 else x for x in (a, b))
    assert_equal(load(f"c.{suffix}"), np.asarray(a @ b))


@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize(("given", "name"), [("", "result"), (":/g/c", "g/c"), (":a", "a")])
def test_a_result_beside_its_operands_keeps_the_rest(suffix, given, name):
    x = f"x.{suffix}"
    save(x, a=A, b=B)
    multiply(f"{x}:a {x}:/b -o {x}{given}")
    for each, array in ({"a": A, "b": B} | {name: A @ B}).items():
        assert_equal(load(x, each), array)


@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize("result", ["x.{}:a", "x.{}:g/new", "new.{}:g/c"])
def test_a_failure_leaves_no_half_written_result(suffix, result, monkeypatch):
    def half_a_product(self, a, b, out):
        out[0] = 1
        signal.raise_signal(signal.SIGTERM)

    x = f"x.{suffix}"
    save(x, a=A, b=B)
    monkeypatch.setattr(hetmm.Scheduler, "matmul", half_a_product)
    assert hetmm_command(f"multiply {x}:a {x}:b -o {result.format(suffix)}").status == 143
    assert os.listdir() == [x]
    assert_equal(load(x, "a"), A)
    assert_refused(f"{x} {x} -o c.npy", "holds a, b;")


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_names_are_listed(suffix):
    x = f"x.{suffix}"
    save(x, **{"a": A, "deep/b": B, "when": np.array([b"now"]) if suffix == "h5" else A})
    assert_refused(f"{x} {x} -o c.npy", "a, deep/b, when", f"{x}:a")
    assert_refused(f"{x}:deep {x}:a -o c.npy", "no array deep", "a, deep/b")


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_a_result_never_replaces_a_group(suffix):
    x = f"x.{suffix}"
    save(x, **{"a": A, "g/b": B})
    assert_refused(f"{x}:a {x}:g/b -o {x}:g", "cannot write")
    assert_refused(f"{x}:a {x}:g/b -o {x}:a/c", "group")


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_a_result_never_replaces_something_else(suffix):
    save("x.npz", a=A, b=B)
    Path(f"c.{suffix}").write_text("precious")
    assert_refused(f"x.npz:a x.npz:b -o c.{suffix}", f"c.{suffix}")


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_a_result_larger_than_the_disk(suffix):
    save("a.npy", a=np.ones((2**29, 0)))
    assert_refused(f"a.npy a.npy --transpose-b -o c.{suffix}", "no room on disk")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_zarr_group_keeps_its_format_and_its_index(version):
    zarr.open_group("x.zarr", zarr_format=version).create_array("a", data=A, chunks=(8, 8))
    zarr.consolidate_metadata("x.zarr")
    multiply("x.zarr/a x.zarr -o x.zarr/g/c --transpose-a")
    assert_equal(zarr.open_consolidated("x.zarr")["g/c"][...], A.T @ A)


@pytest.mark.parametrize("user_block", [512, 8192, 2**20])
def test_an_operands_format_is_told_by_its_contents(user_block):
    with h5py.File("a.nc", "w", userblock_size=user_block) as file:
        file["a"] = A
    save("b.npy", b=B)
    os.rename("b.npy", "12:30.h5")
    multiply("a.nc:a 12:30.h5 -o 12:31.npy")
    assert_equal(load("12:31.npy"), A @ B)


def test_other_names_for_the_result():
    save("x.npz", a=A, b=B)
    assert_refused("x.npz:a x.npz:b -o c.csv", ".npy, .npz, HDF5")
    multiply("x.npz:a x.npz:b -o c")
    multiply("x.npz:a x.npz:b -o c.out", warning=".npy file")
    assert_equal(np.load("c"), A @ B)
    assert_equal(np.load("c.out"), A @ B)


def test_files_whose_numbers_are_not_the_matrix():
    save("x.h5", packed=A, text=np.array([b"a"]), null=h5py.Empty("f4"))
    with h5py.File("x.h5", "r+") as file:
        file["packed"].attrs["scale_factor"] = [0.25]
    save("sparse.npz", data=A, shape=A.shape, format="csr")
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.writestr("data.pkl", "")
    causes = {"x.h5:packed": "scale_factor", "x.h5:text": "numeric", "x.h5:null": "scalar"}
    for x, cause in (causes | {"sparse.npz": "sparse matrix", "x.zip": "unzip"}).items():
        assert_refused(f"{x} {x} -o c.npy", cause)


@pytest.mark.parametrize("file", ["x.npz", "x.h5", "x.zarr/a/zarr.json", "x.zarr/a/c/0/0"])
def test_truncated_files(file):
    x = file.partition("/")[0]
    save(x, a=A)
    os.truncate(file, os.path.getsize(file) // 2)
    assert_refused(f"{x} {x} --transpose-a -o c.npy", x)


@pytest.mark.parametrize(
    ("library", "extra", "suffix"), [("h5py", "hdf5", "h5"), ("zarr", "zarr", "zarr")]
)
def test_a_missing_library_names_its_extra(library, extra, suffix, monkeypatch):
    save(f"x.{suffix}", a=A)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"hetmm.cli.files.{extra}", raising=False)
    assert_refused(f"x.{suffix} x.{suffix} -o c.npy", f"pip install 'hetmm[{extra}]'")


@pytest.mark.parametrize(
    ("stored", "asked"), [("f8", "f4"), ("i8", "f4"), ("?", "i4"), ("f2", "f8"), ("f4", "c8")]
)
def test_dtype_is_numpys(stored, asked):
    a, b = A.astype(stored), B.astype(stored)
    save("x.npz", a=a, b=b)
    multiply(f"x.npz:a x.npz:b -o c.npy --dtype {asked}")
    assert_equal(load("c.npy"), np.matmul(a, b, dtype=asked))


@pytest.mark.parametrize("dtype", ["int32", "float33", "U3"])
def test_a_dtype_that_cannot_hold_the_operands(dtype):
    save("x.npz", a=A, b=B)
    assert_refused(f"x.npz:a x.npz:b -o c.npy --dtype {dtype}", "--dtype", dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_trace_that_cannot_be_written_spares_the_result():
    save("x.npz", a=A, b=B)
    multiply("x.npz:a x.npz:b -o c.npy --trace /dev/full", warning="/dev/full")
    assert_equal(load("c.npy"), A @ B)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("on_device", [False, True])
def test_nothing_is_mapped_when_the_result_is_renamed(on_device, device, tmp_path, monkeypatch):
    maps, replace = [], Path.replace

    def watched(source, target):
        maps.append(Path("/proc/self/maps").read_text())
        return replace(source, target)

    save("a.npy", a=A)
    monkeypatch.setattr(Path, "replace", watched)
    multiply("a.npy a.npy --transpose-a -o a.npy" + f" --devices {device} --no-cpu" * on_device)
    assert str(tmp_path) not in maps[-1]


def test_a_hang_up_under_nohup_is_still_ignored(monkeypatch):
    matmul = hetmm.Scheduler.matmul

    def hung_up(*arguments, **options):
        signal.raise_signal(signal.SIGHUP)
        return matmul(*arguments, **options)

    save("x.npz", a=A, b=B)
    monkeypatch.setattr(hetmm.Scheduler, "matmul", hung_up)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        multiply("x.npz:a x.npz:b -o c.npy")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert_equal(load("c.npy"), A @ B)
