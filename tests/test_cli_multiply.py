"""`hetmm multiply`: every .npy that NumPy writes, every refusal, and an all-or-nothing result."""

import errno
import os
import pickle
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
from command_line import hetmm_command
from numpy.lib import format as npy_format

import hetmm

MULTIPLY = "multiply a.npy b.npy -o c.npy"
OLD_RESULT = b"an earlier result"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, shape, dtype="float32", order="C", version=None):
    """Small whole numbers, whose products are exact in every type."""
    random = np.random.default_rng(list(name.encode()))
    values = random.integers(0, 3, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.integers(0, 3, shape)
    array = np.array(values, dtype, order=order)
    with open(name, "wb") as file:
        npy_format.write_array(file, array, version)
    return array


def assert_product(a, b, flags="", result="c.npy"):
    outcome = hetmm_command(f"multiply a.npy b.npy -o {result} {flags}")
    assert (outcome.status, outcome.err) == (0, "")
    np.testing.assert_array_equal(np.load(result), a @ b, strict=True)
    assert not list(Path().glob(".*"))
    return outcome


def folder_contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_refused(command, *causes):
    """The command fails with one line, and leaves the folder as it was."""
    Path("c.npy").write_bytes(OLD_RESULT)
    before = folder_contents()
    hetmm_command(command).assert_refused(*causes)
    assert folder_contents() == before


@pytest.mark.parametrize(
    ("dtype", "order", "version"),
    [
        ("<f4", "C", (1, 0)),
        (">f4", "F", (2, 0)),
        (">f8", "C", (3, 0)),
        ("<f2", "F", None),
        (">c8", "F", None),
    ],
)
def test_every_layout_runs_on_the_device(device, dtype, order, version):
    a = save("a.npy", (67, 45), dtype, order, version)
    b = save("b.npy", (45, 130), dtype, order, version)
    outcome = assert_product(a, b, f"--devices {device} --no-cpu")
    assert hetmm.devices()[device].name in outcome.out
    assert "BLAS" not in outcome.out


@pytest.mark.parametrize("dtype", "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
def test_every_numeric_type(dtype):
    assert_product(save("a.npy", (5, 7), dtype), save("b.npy", (7, 3), dtype))


@pytest.mark.parametrize("dtypes", [("i1", "f2"), (">i8", "u8"), ("f8", "c8"), ("?", ">u2")])
def test_mixed_types_are_promoted(dtypes):
    assert_product(save("a.npy", (5, 7), dtypes[0]), save("b.npy", (7, 3), dtypes[1]))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (7, 3)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((4, 1, 5, 7), (2, 7, 3)),
        ((5, 0), (0, 3)),
        ((0, 7), (7, 3)),
        ((0, 5, 7), (7,)),
    ],
)
def test_vectors_stacks_and_empty_arrays(left, right):
    assert_product(save("a.npy", left), save("b.npy", right))


def test_result_may_replace_an_operand_and_keeps_its_permissions():
    a, b = save("a.npy", (9, 9)), save("b.npy", (9, 9))
    os.chmod("a.npy", 0o640)
    assert_product(a, b, result="a.npy")
    assert stat.S_IMODE(os.stat("a.npy").st_mode) == 0o640


def test_result_is_written_through_a_link():
    os.symlink("elsewhere.npy", "c.npy")
    assert_product(save("a.npy", (3, 3)), save("b.npy", (3, 3)))
    assert Path("c.npy").is_symlink()


def test_progress_bar_goes_to_standard_error(device):
    save("a.npy", (200, 200))
    outcome = hetmm_command(f"multiply a.npy a.npy -o c.npy --progress --devices {device} --no-cpu")
    assert outcome.status == 0
    assert "100%" in outcome.err
    assert "%" not in outcome.out


@pytest.mark.parametrize("kept_bytes", [0, 3, 7, 9, 50, 128, 163])
def test_truncated_file(kept_bytes):
    save("a.npy", (3, 3))
    save("b.npy", (3, 3))
    os.truncate("b.npy", kept_bytes)
    assert_refused(MULTIPLY, "b.npy", "truncated")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"NUMPY\x01", b"NUMPY\x09", "version 9.0"),
        (b"(3, 3)", b"(3,-3)", "damaged"),
        (b"(3, 3)", b"(3, 3(", "damaged"),
        (b"<f4", b"<z4", "damaged"),
        (b"shape", b"shoes", "damaged"),
    ],
)
def test_damaged_header(old, new, cause):
    save("a.npy", (3, 3), "<f4")
    Path("b.npy").write_bytes(Path("a.npy").read_bytes().replace(old, new))
    assert_refused(MULTIPLY, "b.npy", cause)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.savetxt(file, np.eye(3)), ".npy, .npz, HDF5 (.h5) and Zarr"),
        (lambda file: pickle.dump(np.eye(3), file), "unknown format"),
        (lambda file: np.save(file, np.eye(3, dtype=object)), "pickled"),
        (lambda file: np.save(file, np.full((3, 3), "text")), "not a numeric type"),
        (lambda file: np.save(file, np.zeros((3, 3), "f4,i4")), "not a numeric type"),
    ],
)
def test_other_formats(write, cause):
    save("a.npy", (3, 3))
    with open("b.npy", "wb") as file:
        write(file)
    assert_refused(MULTIPLY, "b.npy", cause)


@pytest.mark.parametrize(
    ("left", "right", "cause"),
    [
        ((3, 4), (5, 6), "inner dimension (4 and 5)"),
        ((4,), (5,), "inner dimension (4 and 5)"),
        ((2, 4, 4), (3, 4, 4), "do not broadcast"),
        ((), (4, 4), "scalar"),
    ],
)
def test_mismatched_shapes(left, right, cause):
    save("a.npy", left)
    save("b.npy", right)
    assert_refused(MULTIPLY, str(left), str(right), cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.npy -o c.npy", "absent.npy: No such file"),
        ("pipe -o c.npy", "not a regular file"),
        ("a.npy -o pipe", "not a regular file"),
        ("a.npy -o .", "not a regular file"),
        ("a.npy -o absent/c.npy", "folder does not exist"),
        ("a.npy -o c.npy --trace absent/trace.json", "absent/trace.json"),
        ("a.npy -o c.npy --devices 99", "99"),
    ],
)
def test_bad_paths_and_options(arguments, cause):
    save("a.npy", (3, 3))
    os.mkfifo("pipe")
    assert_refused(f"multiply a.npy {arguments}", cause)


def test_result_larger_than_the_disk():
    save("a.npy", (2**30, 0))
    save("b.npy", (0, 2**30))
    assert_refused(MULTIPLY, "no room on disk", "c.npy")


def test_quota_is_met_before_the_work(monkeypatch):
    def over_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", over_quota, raising=False)
    monkeypatch.delattr(hetmm.Scheduler, "matmul")
    save("a.npy", (3, 3))
    save("b.npy", (3, 3))
    assert_refused(MULTIPLY, "no room on disk", "quota")


def lose_the_device():
    raise hetmm.DeviceError("the device is gone")


@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        (lose_the_device, 1),
        (lambda: signal.raise_signal(signal.SIGINT), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
        (lambda: signal.raise_signal(signal.SIGHUP), 129),
    ],
)
def test_failure_midway_leaves_the_folder_as_it_was(mishap, status, monkeypatch):
    save("a.npy", (3, 3))
    before = folder_contents()

    def half_a_product(self, a, b, out):
        out[0] = 1
        assert Path("a.npy").read_bytes() == before[Path("a.npy")], "a kill here would lose it"
        mishap()

    monkeypatch.setattr(hetmm.Scheduler, "matmul", half_a_product)
    outcome = hetmm_command("multiply a.npy a.npy -o a.npy")

    assert outcome.status == status
    assert len(outcome.err.splitlines()) <= 1
    assert folder_contents() == before
