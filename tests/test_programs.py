"""The benchmark of unedited programs, shrunk until it runs anywhere."""

import statistics

import numpy as np
import pytest
from support import needed

from experiments.command import ROOT
from experiments.programs import __main__ as programs
from experiments.programs.suite import corrcoef, einsum
from experiments.records import Record

SUITE = ROOT / "experiments" / "programs" / "suite"


def run(flags, folder):
    status = programs.main([*flags.split(), "--json", str(folder / "programs.json")])
    return status, Record.read(folder / "programs.json").rows


def test_every_program_is_listed_and_none_mentions_hetmm():
    assert {path.stem for path in SUITE.glob("*.py")} == {*programs.PROGRAMS, "__init__", "common"}
    assert not [path for path in SUITE.glob("*.py") if "hetmm" in path.read_text(encoding="utf-8")]


def test_repeats_give_medians_and_hide_no_wrong_answer(tmp_path, monkeypatch):
    turns = iter([(9, 1, "ok", 0), (4, 2, "wrong", float("nan")), (6, 8, "ok", 1e-15)])
    fields = "plain_seconds", "hetmm_seconds", "status", "difference"
    rest = {"share": 0, "launches": 0}
    monkeypatch.setattr(
        programs.timing, "whole", lambda *_: dict(zip(fields, next(turns), strict=True)) | rest
    )
    status, (row,) = run("--only whole --programs kalman --repeats 3", tmp_path)
    assert (status, row["status"], row["gain"]) == (1, "wrong", 3)


def test_a_program_that_factors_grows_until_it_lasts_long_enough(tmp_path, monkeypatch):
    def whole(_name, scale, _flags):
        times = {"plain_seconds": 2 * scale**2, "hetmm_seconds": 1}
        return times | {"status": "ok", "difference": 0, "share": 0, "launches": 0}

    monkeypatch.setattr(programs.timing, "whole", whole)
    _, (grown, left) = run("--only whole --programs kinship kalman --least-seconds 20", tmp_path)
    assert 20 <= grown["plain_seconds"] == pytest.approx(2 * grown["scale"] ** 2, rel=1e-3)
    assert (left["scale"], left["plain_seconds"]) == (1, 2)


def test_warm_programs_reach_the_device_and_agree(device, tmp_path, capsys):
    needed("sklearn"), needed("statsmodels")
    flags = f"--only warm --devices {device} --no-cpu"
    status, rows = run(f"{flags} --scale 0.02", tmp_path)
    assert status == 0
    assert all(row["launches"] for row in rows)
    mean = statistics.geometric_mean(row["gain"] for row in rows)
    assert (
        abs(float(capsys.readouterr().out.split("geometric mean ")[1].split(",")[0]) - mean) < 0.01
    )


def test_a_whole_process_gets_the_schedulers_flags(device, tmp_path):
    flags = f"--only whole --scale 0.1 --programs einsum --devices {device} --no-cpu"
    status, [row] = run(flags, tmp_path)
    assert (status, row["mode"]) == (0, "whole")
    assert row["launches"]
    assert 0 < row["share"] <= 1


def test_a_failure_or_a_wrong_answer_is_reported_and_spares_the_rest(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(corrcoef, "compute", lambda signals: random.random(3))
    monkeypatch.setattr(einsum, "compute", lambda *inputs: 1 / 0)
    flags = "--only warm --scale 0.01 --devices none --programs einsum corrcoef kalman"
    status, rows = run(flags, tmp_path)
    assert (status, [row["status"] for row in rows]) == (1, ["failed", "wrong", "ok"])
