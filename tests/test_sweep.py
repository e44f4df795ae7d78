"""`hetmm sweep`."""

import json
import os
import shutil
import sys

import pytest
from command_line import hetmm_command

import hetmm
from hetmm.tuning import sweep
from hetmm.tuning.benchmark import Shape

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "let_blas_rest", lambda: None)
    monkeypatch.chdir(tmp_path)


def saved(folder):
    return json.loads((folder / "s.json").read_text())


def at_size(monkeypatch, n, act):
    """`act(out)` follows each product of that size."""
    matmul = hetmm.Scheduler.matmul

    def followed(self, a, b, out):
        matmul(self, a, b, out)
        if len(a) == n:
            act(out)

    monkeypatch.setattr(hetmm.Scheduler, "matmul", followed)


def test_each_depth_of_recursion_runs_on_the_device(device, tmp_path):
    outcome = hetmm_command(f"sweep recursion-point 64 --devices {device} -o s.json --plot s.png")
    assert outcome.status == 0
    record, name = saved(tmp_path), hetmm.devices()[device].name
    depths = [(row["value"], row["leaves"]) for row in record["rows"]]
    assert depths == [(8, 512), (16, 64), (32, 8), (64, 1), (None, 1)]
    assert all(row["ran_on"].startswith(f"{name} (") for row in record["rows"])
    assert record["rows"][-1]["runs"] == record["rows"][-2]["runs"]
    assert record["complete"]
    (marked,) = (line for line in outcome.out.splitlines() if " * " in line)
    assert marked.split()[:3] == ["64", "*", "1"]
    assert "5/5" in outcome.err
    assert (tmp_path / "s.png").read_bytes().startswith(PNG)


def test_k0_divides_the_sizes_between_blas_and_the_device(device, tmp_path):
    flags = f"--values 50 0 --dtype float32 --dtype float64 --devices {device}"
    assert hetmm_command(f"sweep k0 40 60x70x50 {flags} -o s.json --plot s.png").status == 0
    rows = [row for row in saved(tmp_path)["rows"] if row["value"] is not None]
    on_blas = [(row["dtype"], row["m"], row["value"]) for row in rows if row["ran_on"] == "BLAS"]
    assert (len(rows), on_blas) == (8, [("float32", 40, 50), ("float64", 40, 50)])


def test_k0_divides_the_sizes_of_an_operation_too(device, tmp_path):
    flags = f"--operation solve --values 40 --devices {device} -o s.json --plot s.png"
    assert hetmm_command(f"sweep k0 30 90 {flags}").status == 0
    rows = [row for row in saved(tmp_path)["rows"] if row["value"] is not None]
    assert [(row["n"], row["ran_on"] == "BLAS") for row in rows] == [(30, True), (90, False)]
    assert hetmm_command(f"sweep k1 30 {flags}").status == 1


def test_k1_times_one_device_and_both(pocl_pair, tmp_path):
    devices = ",".join(map(str, pocl_pair))
    line = f"sweep k1 256 --devices {devices} --deterministic -o s.json --trace t.json"
    assert hetmm_command(line).status == 0
    both, one, _ = saved(tmp_path)["rows"]
    assert [row["ran_on"].count("(portable)") for row in (both, one)] == [2, 1]
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_a_pinned_threshold_is_not_called_the_models(device):
    outcome = hetmm_command(f"sweep k0 40 --values 99 --devices {device} --profile a8-3850")
    assert "* The profile's pinned choice: 400" in outcome.out


def test_usual_sizes_are_those_that_the_device_does_briefly(device, pretend):
    pretend(device, name="slow", kind="cpu", compute_units=1, clock_megahertz=500)
    options = {"devices": [device], "tensor_cores": False}
    assert [shape.n for shape in sweep.Sweep("k0", options).shapes] == [128, 256, 384, 512, 768]
    assert sweep.Sweep("recursion_point", options).values == [64, 128, 256, 512]


def test_slowdowns_leave_out_an_unfinished_size():
    times = {1: {5: 1, 9: 4, None: 1}, 2: {5: 2, 9: 2, None: 8}, 3: {5: 99}}
    rows = [
        {"m": n, "n": n, "k": n, "dtype": "float32", "value": value, "seconds": seconds}
        for n, each in times.items()
        for value, seconds in each.items()
    ]
    assert sweep.slowdowns(rows, "float32") == pytest.approx({5: 1, 9: 2, None: 2})


def test_leaf_size_is_exact():
    assert [sweep.leaf_size(Shape(1000, 1000, k)) for k in (999, 1000, 1001)] == [999, 1000, 1000]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "threshold"),
        ("k2", "k2"),
        ("k0 4x5", "MxNxK"),
        ("k0 --values -1", "whole number"),
        ("k0 --dtype int8", "int8"),
        ("k0 --k0 5", "--values"),
        ("k0 --no-cpu", "--no-cpu"),
        ("k0 --devices none", "--devices"),
        ("k0 --devices 99", "99"),
        ("k1", "two devices"),
        ("recursion-point --values 0", "at least 1"),
        ("k0 -o absent/s.json", "folder does not exist"),
        ("k0 -o .", "not a regular file"),
        ("k0 --plot absent/s.png", "folder does not exist"),
        ("k0 --plot s.pdf", ".png"),
        ("k0 -o s.png --plot ./s.png", "both name"),
    ],
)
def test_bad_arguments_are_refused_before_measuring(line, cause, device, tmp_path):
    hetmm_command(f"sweep --devices {device} {line}").assert_refused(cause)
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_refused_before_measuring(device):
    ends = os.pipe()  # as `-o /dev/stdout | jq` gives
    outcome = hetmm_command(f"sweep k0 40 --values 99 --devices {device} -o /dev/fd/{ends[1]}")
    for end in ends:
        os.close(end)
    outcome.assert_refused("not a regular file")


def test_a_device_without_float64_is_refused(device, pretend):
    pretend(device, fp64=False)
    hetmm_command(f"sweep k0 --dtype float64 --devices {device}").assert_refused("no float64")


def test_only_a_plot_needs_matplotlib(device, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    line = f"sweep k0 40 --values 99 --devices {device}"
    hetmm_command(f"{line} --plot s.png").assert_refused("pip install 'hetmm[plot]'")
    assert hetmm_command(line).status == 0


def interrupt(out):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("act", "status", "cause"),
    [(interrupt, 130, "interrupted"), (lambda out: out.fill(1), 1, "wrong answer at 50×50×50")],
)
def test_a_sweep_cut_short_keeps_what_it_measured(
    act, status, cause, device, tmp_path, monkeypatch
):
    at_size(monkeypatch, 50, act)
    outcome = hetmm_command(f"sweep k0 40 50 --values 99 --devices {device} -o s.json --plot s.png")
    assert (outcome.status, saved(tmp_path)["complete"]) == (status, False)
    assert cause in outcome.err
    assert "40³" in outcome.out
    assert [row["n"] for row in saved(tmp_path)["rows"]] == [40, 40]
    assert (tmp_path / "s.png").read_bytes().startswith(PNG)


def test_a_sweep_that_measured_nothing_leaves_an_older_file(device, tmp_path, monkeypatch):
    (tmp_path / "s.json").write_text("[1]")
    at_size(monkeypatch, 40, interrupt)
    assert hetmm_command(f"sweep k0 40 --values 99 --devices {device} -o s.json").status == 130
    assert saved(tmp_path) == [1]


def test_a_folder_that_vanishes_costs_neither_table_nor_plot(device, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    at_size(monkeypatch, 40, lambda out: shutil.rmtree("gone", ignore_errors=True))
    line = f"sweep k0 40 --values 99 --devices {device} -o gone/s.json --plot s.png"
    outcome = hetmm_command(line)
    assert outcome.status == 1
    assert "cannot write gone/s.json" in outcome.err
    assert "40³" in outcome.out
    assert (tmp_path / "s.png").read_bytes().startswith(PNG)
