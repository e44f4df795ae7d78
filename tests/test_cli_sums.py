"""`hetmm multiply` gives its result a type that holds the sums. Only `--dtype` narrows."""

import os

import numpy as np
import pytest
from array_files import FORMATS, assert_equal, assert_refused, load, multiply, save

import hetmm
from experiments.scaling.launcher import run_python
from hetmm.cli.files.blocks import boxes


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small_but_last(value, dtype):
    """Only its last row's sums are large."""
    return np.array([[1, 0, 1], [0, 1, 0], [value, value, value]], dtype)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("x", "wider"),
    [
        (small_but_last(20, "u1"), "u2"),
        (small_but_last(-128, "i1"), "i4"),
        (small_but_last(2**20, ">i4"), "i8"),
        (np.diag([2**31 + 1] * 3), "i8"),  # its bound overflows, but its sums do not
        (small_but_last(256, "f2"), "f4"),
        (np.diag([np.nan, 1, 256]).astype("f2"), "f4"),
        (np.diag([np.inf, np.nan, 1]).astype("f2"), "f2"),
        (np.diag([200] * 3).astype("f2"), "f2"),
        (np.full((3, 3), 2**-14, "f2"), "f4"),
        (np.zeros((3, 3), "f2"), "f2"),
        (small_but_last(2.0**70, "f4"), "f8"),
        (small_but_last(2.0**70 * 1j, "c8"), "c16"),
    ],
)
def test_the_type_holds_the_sums(x, wider, suffix):
    save("x.npy", x=x)
    multiply(f"x.npy x.npy --transpose-b -o c.{suffix}")
    with np.errstate(invalid="ignore"):
        assert_equal(load(f"c.{suffix}"), np.matmul(x, x.T, dtype=wider))


@pytest.mark.parametrize(("dtype", "wider"), [("u1", "u4"), ("f2", "f4")])
@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_stores_are_widened_on_a_device(dtype, wider, suffix, device):
    x, counts = f"x.{suffix}", np.random.default_rng(0).integers(0, 99, (40, 70)).astype(dtype)
    save(x, x=counts)
    outcome = multiply(f"{x}:x {x}:x --transpose-b -o {x}:x --devices {device} --no-cpu")
    assert hetmm.devices()[device].name in outcome.out
    assert_equal(load(x, "x"), np.matmul(counts, counts.T, dtype=wider))


@pytest.mark.parametrize(("value", "dtype"), [(2**32, "i8"), (2**32, "u8"), (1e200, "f8")])
def test_sums_that_no_type_holds(value, dtype):
    save("x.npy", x=small_but_last(value, dtype))
    assert_refused("x.npy x.npy -o x.npy", "overflow", "--dtype float64")
    multiply("x.npy x.npy -o c.npy --dtype float64")
    assert load("c.npy")[2, 2] >= float(value) * value


def test_dtype_narrows():
    save("x.npz", counts=small_but_last(20, "u1"), halves=small_but_last(256, "f2"))
    multiply("x.npz:counts x.npz:counts --transpose-b -o c.npy --dtype uint8", warning="wrap")
    assert_equal(load("c.npy")[2, 2], np.uint8(1200 % 256))
    multiply("x.npz:halves x.npz:halves --transpose-b -o c.npy --dtype float16")
    assert_equal(load("c.npy")[2, 2], np.float16("inf"))


@pytest.mark.parametrize(("value", "dtype", "wider"), [(20, "u1", "u2"), (256, "f2", "f4")])
def test_ranks_widen_for_the_sums_of_one(value, dtype, wider, tmp_path):
    save("x.h5", x=(x := small_but_last(value, dtype)))
    files = tmp_path / "x.h5", tmp_path / "x.h5", "-o", tmp_path / "c.npy", "--transpose-b"
    job = run_python(2, ("-m", "hetmm", "multiply", "--mpi", *files, "--devices", "none"), 100)
    assert (job.returncode, job.stderr) == (0, "")
    assert_equal(load("c.npy"), np.matmul(x, x.T, dtype=wider))
    assert sorted(os.listdir()) == ["c.npy", "x.h5"]


@pytest.mark.parametrize("chunks", [None, (1, 2, 3), (9, 9, 9)])
@pytest.mark.parametrize("entries", [1, 6, 20, 1000])
def test_a_scan_meets_every_entry_once(chunks, entries):
    counts = np.zeros((3, 5, 7), int).view(type("Chunked", (np.ndarray,), {"chunks": chunks}))
    for box in boxes(counts, entries):
        counts[box] += 1
        assert counts[box].size <= max(entries, np.prod(chunks or 1))
    assert (counts == 1).all()
