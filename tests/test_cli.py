"""The scheduler flags, and the `probe`, `plan` and `bench` commands."""

import argparse
import inspect
import json
import math
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command_line import hetmm_command

import hetmm
from hetmm.engines import hardware
from hetmm.tuning.benchmark import CheckedProduct, Shape
from hetmm.tuning.flags import OPERATIONS, add_scheduler_flags, scheduler_options
from hetmm.tuning.operations import checked

EVERY_FLAG = (
    "--devices 0,1 --no-cpu --memory-limit 2GiB --k0 0 --k1 900 --recursion-point 500 "
    "--precision high --no-tensor-cores --winograd auto --deterministic --profile a8-3850 "
    "--trace t.json"
)


def options_from(flags):
    parser = argparse.ArgumentParser()
    add_scheduler_flags(parser)
    return scheduler_options(parser.parse_args(flags.split()))


def unfolded(text):
    return " ".join(text.split())


def test_runs_as_a_module_on_a_terminal_without_unicode():
    done = subprocess.run(
        [sys.executable, "-m", "hetmm", "plan", "8", "8", "8", "--devices", "none"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout


def test_flags_become_the_options_of_the_same_name():
    assert options_from("") == {}
    assert options_from(EVERY_FLAG) == {
        "devices": [0, 1],
        "use_cpu": False,
        "memory_limit": 2 * 2**30,
        "k0": 0,
        "k1": 900,
        "recursion_point": 500,
        "precision": "high",
        "tensor_cores": False,
        "winograd": "auto",
        "deterministic": True,
        "profile": "a8-3850",
        "trace": "t.json",
    }


def test_every_scheduler_option_has_a_flag():
    options = set(inspect.signature(hetmm.Scheduler).parameters)
    assert options - {"progress"} == set(options_from(EVERY_FLAG))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("4096", 4096),
        ("500MB", 500 * 10**6),
        ("1.5gib", 3 * 2**29),
        ("0=1KiB,2=3k", {0: 1024, 2: 3000}),
    ],
)
def test_memory_limit_units(text, limit):
    assert options_from(f"--memory-limit {text}") == {"memory_limit": limit}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("divide", "divide"),
        ("plan 1 2", "K"),
        ("plan 1x2", "MxNxK"),
        ("plan 1 2 -3", "-3"),
        ("plan 1 2 3 --dtype float33", "float33"),
        ("plan 1 2 3 --memory-limit lots", "2GiB"),
        ("plan 1 2 3 --devices gpu", "gpu"),
        ("plan 1 2 3 --devices 99", "99"),
        ("plan 1 2 3 --profile absent", "absent"),
        ("bench 4x5", "MxNxK"),
        ("bench 4x5x6 --operation qr", "MxN"),
        ("bench 0", "at least 1"),
    ],
)
def test_bad_arguments_get_one_line(line, cause):
    hetmm_command(line).assert_refused(cause)


def test_probe_reports_each_device_and_its_kernel(device):
    findings = json.loads(hetmm_command("probe --json").out)
    assert [found["name"] for found in findings["devices"]] == [d.name for d in hetmm.devices()]
    found, actual = findings["devices"][device], hetmm.devices()[device]
    assert found["usable"]
    assert found["kernel"]["float32"] in actual.kernels["float32"]
    assert found["capacity"]["float32"] == actual.capacity("float32")
    assert found["max_buffer_bytes"] == actual.max_buffer_bytes


def test_probe_shows_pinned_thresholds_and_flushed_subnormals(device, monkeypatch):
    flushing = replace(hetmm.devices()[device], flushes_subnormals=True)
    monkeypatch.setattr(hetmm, "devices", lambda: [flushing])
    text = unfolded(hetmm_command(f"probe --devices {device} --no-cpu --k1 777").out)
    assert f"Device {device}: {unfolded(flushing.name)}" in text
    assert "subnormals flushed" in text
    assert "K1 777 (pinned)" in text


def test_probe_shows_the_address_and_a_capacity_within_the_limit(device, monkeypatch):
    card = replace(hetmm.devices()[device], address="0000:3b:00.0")
    monkeypatch.setattr(hetmm, "devices", lambda: [card])
    text = unfolded(hetmm_command("probe --memory-limit 12MB").out)
    assert "PCI address 0000:3b:00.0" in text
    assert "largest square 1000 (float32), 707 (float64)" in text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", "To run the OpenCL path on the CPU, pass --devices {0} --no-cpu"),
        ("--devices {0}", "unless you pass --no-cpu"),
        ("--devices {0} --no-cpu", None),
    ],
)
def test_probes_advice_follows_the_flags(flags, advice, pocl_pair, monkeypatch):
    cpus = [hetmm.devices()[pocl_pair[0]]]
    monkeypatch.setattr(hetmm, "devices", lambda: cpus)
    given = json.loads(hetmm_command(f"probe --json {flags.format(*pocl_pair)}").out)["advice"]
    assert given is None if advice is None else advice.format(*pocl_pair) in given


def test_probe_names_a_gpu_that_the_flags_leave_out(pocl_pair, monkeypatch):
    card = replace(hetmm.devices()[pocl_pair[1]], kind="gpu")
    monkeypatch.setattr(hetmm, "devices", lambda: [card])
    advice = json.loads(hetmm_command("probe --json --devices none").out)["advice"]
    assert advice.endswith(f"pass --devices {card.index}.")


def test_probe_explains_having_no_device(monkeypatch):
    monkeypatch.setattr(hetmm, "devices", list)
    monkeypatch.setattr(hardware, "why_no_devices", lambda: "No driver was found; install one.")
    outcome = hetmm_command("probe")
    assert outcome.status == 0
    assert "No driver was found; install one." in unfolded(outcome.out)


@pytest.mark.filterwarnings("default::hetmm.DeviceWarning")
def test_probe_explains_devices_that_cannot_compile(monkeypatch):
    def no_kernel(self, dtype):
        warnings.warn("the build failed:\nunknown CPU", hetmm.DeviceWarning, stacklevel=1)
        return {}

    monkeypatch.setattr("hetmm.runtime.session.Session.start", no_kernel)
    outcome = hetmm_command("probe")
    assert outcome.status == 0
    assert outcome.err == "hetmm: warning: the build failed: unknown CPU\n"
    assert "pocl-opencl-icd" in outcome.out


@pytest.mark.parametrize(
    ("sizes", "plain"),
    [
        ("900x700x500", "900 700 500"),
        ("900×700×0", "900 700 0"),
        ("64", "64 64 64"),
        ("9 --k0 4 7 5", "9 7 5 --k0 4"),
    ],
)
def test_plan_takes_sizes_as_bench_does(sizes, plain):
    outcome = hetmm_command(f"plan {sizes} --profile a8-3850")
    assert outcome.status == 0
    assert outcome == hetmm_command(f"plan {plain} --profile a8-3850")


def test_plan_prints_the_librarys_plan(device):
    outcome = hetmm_command(
        f"plan 900 700 500 --dtype float64 --devices {device} --no-cpu --recursion-point 256"
    )
    with hetmm.Scheduler(devices=[device], use_cpu=False, recursion_point=256) as scheduler:
        assert outcome.out.strip() == str(scheduler.plan(900, 700, 500, "float64")).strip()


def test_plan_for_several_of_a_profiles_card():
    def planned(size, flags=""):
        line = f"plan {size} --profile nvidia-h200 --dtype float64 --json {flags}"
        return json.loads(hetmm_command(line).out)

    one, four = planned(65536), planned(65536, "--devices 0,0,0,0")
    assert [len(each["engines"]) for each in (one, four)] == [1, 4]
    assert sum(engine["share"] for engine in four["engines"]) == pytest.approx(1)
    assert four["predicted_seconds"] < one["predicted_seconds"] / 2
    assert (four["m"], four["dtype"], four["idle"]) == (65536, "float64", {})


@pytest.mark.parametrize(
    ("arguments", "count", "reason"),
    [
        ("1500", 1, "share the host's copying"),
        ("64", 2, "BLAS would take under"),
        ("1500 --k0 2000", 2, "K0"),
        ("9000 --k1 10000", 1, "K1"),
    ],
)
def test_plan_says_why_a_card_is_idle(arguments, count, reason):
    lines = hetmm_command(f"plan {arguments} --profile nvidia-h200 --devices 0,0").out
    assert "\nIdle       NVIDIA H200" in lines
    assert unfolded(lines).count(reason) == count


def test_any_index_is_a_profiles_only_card():
    plans = [
        hetmm_command(f"plan 65536 --profile nvidia-h200 --devices {x}") for x in ("0,0", "1,5")
    ]
    assert plans[0].out == plans[1].out
    assert "H200 #2" in plans[0].out
    assert "only cards 0 to 1" in hetmm_command("plan 64 --profile a8-3850 --devices 2").err


def test_bench_names_the_engine(device):
    outcome = hetmm_command(f"bench 65 130x7x257 --devices {device} --no-cpu")
    assert outcome.status == 0
    rows = [line for line in outcome.out.splitlines() if hetmm.devices()[device].name in line]
    assert [row.split()[0] for row in rows] == ["65×65×65", "130×7×257"]


def test_bench_prints_nothing_but_json_when_asked(device):
    outcome = hetmm_command(f"bench 130x7x257 --json --dtype float64 --devices {device} --no-cpu")
    (row,) = json.loads(outcome.out)["rows"]
    assert Shape.of(row) == Shape(130, 7, 257, "float64")
    assert hetmm.devices()[device].name in row["hetmm"]["ran_on"]
    assert row["ratio"] == row["numpy"]["seconds"] / row["hetmm"]["seconds"]
    assert 0 < row["hetmm"]["error"] < 1e-14


@pytest.mark.parametrize("operation", OPERATIONS)
def test_bench_times_and_checks_each_operation(device, operation):
    size = "70x40" if operation in ("qr", "lstsq", "svd") else "40"
    flags = f"--operation {operation} --dtype complex128 --json --devices {device} --no-cpu"
    [row] = json.loads(hetmm_command(f"bench {size} {flags}").out)["rows"]
    assert (row["operation"], row["n"]) == (operation, 40)
    assert hetmm.devices()[device].name in row["hetmm"]["ran_on"]
    assert max(row["hetmm"]["error"], row["numpy"]["error"]) < 1e-13


@pytest.mark.parametrize("operation", OPERATIONS[1:])
def test_one_wrong_entry_fails_the_check_of_any_operation(operation):
    problem = checked(Shape(60, 60, 60, "float64", operation=operation))
    answer = problem.function_of(np.linalg)(*problem.arguments)
    assert problem.error(answer) < problem.tolerance
    (answer[0] if isinstance(answer, tuple) else answer).flat[7] += 1e-6
    assert problem.error(answer) > problem.tolerance


def test_bench_cut_short_still_shows_what_it_measured():
    outcome = hetmm_command("bench 65 9999999 --devices none")
    outcome.assert_refused("allocate")
    assert "65×65×65" in outcome.out


def test_bench_allows_for_winograds_larger_error(monkeypatch):
    matmul, scale = hetmm.Scheduler.matmul, 1 + 1.5 * Shape(64, 64, 64).tolerance
    monkeypatch.setattr(
        hetmm.Scheduler, "matmul", lambda self, a, b, out: matmul(self, a * scale, b, out)
    )
    assert hetmm_command("bench 64 --devices none --winograd 1").status == 0
    hetmm_command("bench 64 --devices none").assert_refused("wrong answer")


def test_bench_fails_on_a_wrong_answer(monkeypatch):
    matmul = hetmm.Scheduler.matmul
    monkeypatch.setattr(
        hetmm.Scheduler, "matmul", lambda self, a, b, out: matmul(self, a * 1.001, b, out)
    )
    hetmm_command("bench 64 --devices none").assert_refused("wrong answer")


@pytest.mark.parametrize(
    "shape",
    [Shape(1, 1, 1), Shape(300, 200, 100), Shape(50, 50, 60000, "float64", gram=True)],
    ids=str,
)
def test_check_passes_a_right_answer(shape):
    problem = CheckedProduct.gaussian(shape)
    _, error = problem.attempt(lambda: np.matmul(problem.a, problem.b, out=problem.out))
    assert error < shape.tolerance


def test_check_finds_one_unwritten_entry_outside_its_sample():
    problem = CheckedProduct.gaussian(Shape(300, 200, 100))
    written = np.ones(problem.out.shape, bool)
    row = np.setdiff1d(range(300), problem.rows)[0]
    column = np.setdiff1d(range(200), problem.columns)[0]
    written[row, column] = False

    def all_but_one():
        np.copyto(problem.out, problem.a @ problem.b, where=written)
        return problem.out

    assert problem.attempt(all_but_one)[1] == math.inf
