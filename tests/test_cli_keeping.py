"""`hetmm multiply` keeps what was in its output, whatever its name and whoever else is at work."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from array_files import (
    CONTAINERS,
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
from processes import PYTHONPATH

from experiments.scaling.launcher import run_python
from hetmm.cli import files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs flock and SIGKILL")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize("name", ["s.nwb", "s"])
def test_a_container_by_another_name(suffix, name):
    save(x := f"x.{suffix}", a=A, b=B)
    os.rename(x, name)
    multiply(f"{name}:/a {name}:/b -o {name}")
    os.rename(name, x)
    for each, array in {"a": A, "b": B, "result": A @ B}.items():
        assert_equal(load(x, each), array)


def test_a_file_is_not_turned_into_another_format():
    save("x.npz", a=A, b=B)
    save("x.h5", a=A)
    os.rename("x.h5", "x.npy")
    Path("notes.md").write_text("precious")
    for name in "x.npy", "notes.md":
        assert_refused(f"x.npz:a x.npz:b -o {name}", name, "would be lost")


def test_ranks_spare_a_container_by_another_name(tmp_path):
    save("x.h5", a=A.T @ A)
    x = Path("x.h5").rename(tmp_path / "s.nwb")
    job = run_python(2, ("-m", "hetmm", "multiply", "--mpi", x, x, "-o", x), 100)
    assert (job.returncode, "only .npy" in job.stderr) == (1, True)
    assert h5py.is_hdf5(x)


def test_an_interrupt_on_one_rank_ends_all_and_spares_the_old_result(tmp_path):
    save("a.npy", a=A.T @ A)
    script = f"""
import signal, sys, hetmm.cli.multiply_mpi as command
from mpi4py import MPI
row_range = command.row_range

def interrupted(rows):
    if MPI.COMM_WORLD.rank:
        signal.raise_signal(signal.SIGTERM)
    return row_range(rows)

command.row_range, a = interrupted, {str(tmp_path / "a.npy")!r}
sys.exit(command.hetmm.cli.main(["multiply", "--mpi", a, a, "-o", a, "--devices", "none"]))
"""
    assert run_python(2, ("-c", script), 30).returncode != 0
    assert_equal(load("a.npy"), A.T @ A)
    assert os.listdir() == ["a.npy"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize("exists", [False, True])
def test_writers_that_finish_together(suffix, exists):
    x, names = f"x.{suffix}", "pqrs"
    if exists:
        save(x, a=A)
        if suffix == "zarr":
            zarr.consolidate_metadata(x)
    finished = threading.Barrier(len(names), timeout=60)

    def write(name):
        with files.write(files.locate(f"{x}:{name}")) as allocate:
            allocate(A.shape, A.dtype)[...] = A + ord(name)
            finished.wait()

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(write, names))
    for name in names:
        assert_equal(load(x, name), A + ord(name))
    if exists:
        assert_equal(load(x, "a"), A)
    assert os.listdir() == [x]


def test_a_group_that_appears_meanwhile_is_not_replaced():
    save("x.npz", a=A, b=B)
    writing = files.write(files.locate("c.zarr"))
    writing.__enter__()(A.shape, A.dtype)
    assert hetmm_command("multiply x.npz:a x.npz:b -o c.zarr:p").status == 0
    with pytest.raises(ValueError, match="not a Zarr array"):
        writing.__exit__(None, None, None)
    assert_equal(load("c.zarr", "p"), A @ B)


def test_an_archive_that_another_program_saves_meanwhile(monkeypatch):
    save("x.npz", a=A, b=B)
    monkeypatch.setattr("hetmm.cli.files.npz._copy_all_but", lambda *_: save("x.npz", new=A))
    hetmm_command("multiply x.npz:a x.npz:b -o x.npz").assert_refused("another program")
    assert_equal(load("x.npz", "new"), A)


@contextmanager
def python(script):
    environment = os.environ | {"PYTHONPATH": PYTHONPATH}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        yield process


def test_a_kill_in_mid_product_leaves_the_file_as_it_was_and_the_next_run_tidies_up():
    with h5py.File("x.h5", "w", libver="latest") as file:
        file.update(a=A, b=B)
    before, command = Path("x.h5").read_bytes(), "x.h5:a x.h5:b -o x.h5 --devices none"
    script = f"""
import hetmm.cli, signal
hetmm.Scheduler.matmul = lambda *_, **__: signal.raise_signal(signal.SIGKILL)
hetmm.cli.main("multiply {command}".split())
"""
    with python(script) as process:
        assert process.wait() == -signal.SIGKILL
    assert Path("x.h5").read_bytes() == before
    multiply(command)
    assert os.listdir() == ["x.h5"]


def test_a_result_is_kept_if_its_file_stays_locked(monkeypatch):
    save("x.h5", a=A, b=B)
    monkeypatch.setattr("hetmm.cli.files.hdf5._PATIENCE_SECONDS", 0)
    script = "import h5py, sys; file = h5py.File('x.h5'); print(flush=True); sys.stdin.read()"
    with python(script) as reader:
        reader.stdout.readline()
        outcome = hetmm_command("multiply x.h5:a x.h5:b -o x.h5")
    outcome.assert_refused("another program has it open")
    assert_equal(load(outcome.err.split()[-1]), A @ B)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.parametrize("name", ["result", "g/c"])
def test_a_rewritten_result_takes_the_old_ones_space(libver, n, name):
    with h5py.File("x.h5", "w", libver=libver) as file:
        file["kept"] = A
    sizes = []
    for turn in range(6):
        save("a.npy", a=np.full((n, n), float(turn)))
        multiply(f"a.npy a.npy -o x.h5:{name}")
        sizes.append(os.path.getsize("x.h5"))
    assert sizes[5] <= sizes[2] < sizes[0] + 8192, sizes
    assert_equal(load("x.h5", name), np.full((n, n), 25.0 * n))
    assert_equal(load("x.h5", "kept"), A)


def test_an_interrupted_copy_leaves_the_old_result(monkeypatch):
    def interrupted(_):
        yield np.s_[:5, :]
        raise KeyboardInterrupt

    save("x.h5", a=A, b=B, result=-A @ B)
    monkeypatch.setattr("hetmm.cli.files.hdf5.boxes", interrupted)
    assert hetmm_command("multiply x.h5:a x.h5:b -o x.h5").status == 130
    assert_equal(load("x.h5"), -A @ B)


def test_a_result_replaces_an_array_behind_an_external_link():
    save("far.h5", **{"g/c": A})
    save("x.h5", a=A, b=B, g=h5py.ExternalLink("far.h5", "g"))
    multiply("x.h5:a x.h5:b -o x.h5:g/c")
    assert_equal(load("far.h5", "g/c"), A @ B)
