"""Real MPI jobs. The cases themselves are in mpi_cases.py; this process never starts MPI."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import needed, whole_numbers

import hetmm
from experiments.scaling.launcher import run_python

CASES = Path(__file__).with_name("mpi_cases.py")
LIMIT_SECONDS = 200

ON_ANY_ENGINE = (
    "uneven_rows",
    "block_grids",
    "messages_past_the_limit",
    "ranks_divide_the_node",
    "a_trace_for_each_rank",
)


def run_cases(ranks, devices, cases, folder):
    arguments = ("-m", "mpi4py", CASES, folder, json.dumps(devices), *cases)
    job = run_python(ranks, arguments, LIMIT_SECONDS)
    printed = job.stdout.replace("\x1b[0m", "")  # some libraries reset the colour as they exit
    assert (job.returncode, printed.split()) == (0, list(cases)), job.stderr


def multiply(ranks, folder, *flags):
    files = (folder / "a.npy", folder / "b.npy", "-o", folder / "c.npy")
    return run_python(ranks, ("-m", "hetmm", "multiply", "--mpi", *files, *flags), LIMIT_SECONDS)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_blas(ranks, tmp_path):
    cases = [*ON_ANY_ENGINE, "types_and_layouts", "rows_by_weight", "other_communicators"]
    cases += ["bad_arguments_on_one_rank", "failures_on_one_rank"]
    if ranks > 1:
        cases += ["panels_arrive_during_the_multiply", "memory_is_a_few_panels"]
        cases += ["stores_are_read_one_at_a_time", "interrupts_at_every_call_of_mpi"]
    if ranks == 2:
        cases += ["allotments", "one_thread_at_a_time_is_in_mpi"]
    run_cases(ranks, [], cases, tmp_path)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_pocl(ranks, pocl_pair, tmp_path):
    extra = ["a_goes_up_once", "failures_on_one_rank"] if ranks == 2 else []
    run_cases(ranks, pocl_pair, [*ON_ANY_ENGINE, *extra], tmp_path)


def test_an_interrupt_too_late_to_be_told_ends_the_job(tmp_path):
    job = run_python(2, (CASES, tmp_path, "[]", "an_interrupt_after_the_last_word"), 60)
    assert job.returncode
    assert "KeyboardInterrupt" in job.stderr


@pytest.mark.gpu
def test_two_ranks_share_one_gpu(device, tmp_path):
    assert hetmm.devices()[device].kind == "gpu"
    run_cases(
        2,
        [device],
        ["the_device_is_a_gpu", "a_large_product", *ON_ANY_ENGINE, "a_goes_up_once"],
        tmp_path,
    )


def test_command_multiplies_on_a_device(device, tmp_path):
    a, b = whole_numbers((3, 50), ">f4"), whole_numbers((70, 50), seed=1).T
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    job = multiply(4, tmp_path, "--devices", device, "--no-cpu", "--progress")

    assert job.returncode == 0, job.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b, strict=True)
    assert job.stdout.count(hetmm.devices()[device].name) == 3
    assert "rank 3 ran on no engine" in job.stdout
    assert len(list(tmp_path.iterdir())) == 3


def test_command_transposes_and_widens_a_dataset(tmp_path):
    a = 40 * whole_numbers((50, 7), "int8")
    with needed("h5py").File(tmp_path / "a.npy", "w") as file:  # contents decide, not the name
        file["a"] = a
    np.save(tmp_path / "b.npy", a)
    job = multiply(2, tmp_path, "--devices", "none", "--transpose-a", "--dtype", "int32")

    assert job.returncode == 0, job.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a.T.astype("int32") @ a, strict=True)


@pytest.mark.parametrize(
    ("b_shape", "flags", "cause"),
    [((5, 4), (), "mismatch"), ((4,), (), "matrices"), ((4, 4), ("--no-cpu",), "no device")],
)
def test_command_fails_in_one_line_and_loses_nothing(b_shape, flags, cause, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((1, 4)))
    np.save(tmp_path / "b.npy", np.ones(b_shape))
    (tmp_path / "c.npy").write_text("precious")
    job = multiply(2, tmp_path, "--devices", "none", *flags)

    assert job.returncode == 1
    [line] = (line for line in job.stderr.splitlines() if line.startswith("hetmm"))
    assert cause in line
    assert "Traceback" not in job.stderr
    assert (tmp_path / "c.npy").read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3


def test_the_extras_are_optional_and_say_what_to_install():
    script = """
import sys, hetmm, hetmm.cli
assert not {"mpi4py", "dask"} & sys.modules.keys()
sys.modules.update(mpi4py=None, dask=None)
hetmm.cli.main("multiply --mpi a.npy b.npy -o c.npy".split())
import hetmm.dask
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=CASES.parents[1]
    )
    assert "hetmm: error: hetmm.mpi needs mpi4py: pip install 'hetmm[mpi]'" in done.stderr
    assert "ImportError: hetmm.dask needs dask: pip install 'hetmm[dask]'" in done.stderr
