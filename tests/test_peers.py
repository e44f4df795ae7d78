"""The peer benchmark, shrunk until it runs anywhere."""

import json
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.peers import __main__ as benchmark
from experiments.peers import linalg
from experiments.peers.cases import all_cases
from experiments.peers.libraries import time_numpy
from experiments.peers.ours import usual_report
from experiments.peers.products import IntegerShape, product_of
from experiments.peers.sweep import sweep
from experiments.stopwatch import Missing, Stopwatch
from hetmm.runtime.race import Standing
from hetmm.tuning.benchmark import CheckedProduct, Shape


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(benchmark, "_BURST_SECONDS", 0)
    for module in ("libraries", "ours"):
        monkeypatch.setattr(f"experiments.peers.{module}.let_blas_rest", lambda: None)


def test_every_case_is_timed_whatever_becomes_of_the_peers(device, tmp_path, monkeypatch, capsys):
    def absent(problem, stopwatch):
        raise Missing("not installed")

    def broken(problem, stopwatch):
        raise RuntimeError("out of memory")

    def idle(problem, stopwatch):
        return stopwatch.time(problem, lambda: problem.out)

    peers = {"absent": absent, "broken": broken, "idle": idle, "NumPy": time_numpy}
    monkeypatch.setattr(benchmark, "PEERS", peers)
    monkeypatch.setattr(benchmark, "time_resident", absent)
    path = tmp_path / "peers.json"
    flags = f"--scale 0.008 --repeats 1 --devices {device} --no-cpu"

    assert benchmark.main([*flags.split(), "--json", str(path)]) == 0, capsys.readouterr().out

    cases = {case["name"]: case for case in json.loads(path.read_text())["cases"]}
    assert list(cases) == [case.name for case in all_cases(scale=1)]
    for name, case in cases.items():
        engines = case["hetmm"]["last_report"]["engines"]
        if name.startswith("int"):
            assert case["hetmm"]["error"] == 0
        if name != "int64-1024":
            assert any(engine["kind"] == "opencl" and engine["launches"] for engine in engines)
        assert case["hetmm"]["kernels"]
    assert list(cases["int64-1024"]["peers"]) == [cases["int64-1024"]["baseline"]] == ["NumPy"]
    assert cases["int8-16384"]["peers"]["idle"]["status"] == "wrong"
    assert cases["int32-8192"]["baseline"] == "square-8192"
    statuses = {name: peer["status"] for name, peer in cases["gram"]["peers"].items()}
    assert statuses == {"absent": "missing", "broken": "failed", "idle": "wrong", "NumPy": "ok"}
    assert cases["gram"]["baseline"] == cases["float16-8192"]["baseline"] == "NumPy"
    assert cases["float16-8192"]["peers"]["idle"]["status"] == "wrong"
    assert list(cases["forced-256"]["peers"]) == ["absent", "broken", "idle"]
    assert cases["pinned-float64-4096"]["hetmm"]["link_seconds"] > 0
    assert cases["float64-4096"]["hetmm"]["copying_seconds"] > 0
    assert cases["twice-2048"]["baseline"] == "square-2048"


@pytest.mark.parametrize(("flags", "timed"), [("--peers NumPy", ["NumPy"]), ("--no-peers", [])])
def test_only_the_chosen_peers_run_and_no_device_is_no_failure(flags, timed, tmp_path):
    path = tmp_path / "peers.json"
    flags += " --cases twice-2048 --scale 0.008 --devices none"
    assert benchmark.main([*flags.split(), "--json", str(path)]) == 0
    square, twice = json.loads(path.read_text())["cases"]
    assert list(square["peers"]) == timed
    assert twice["hetmm"]["status"] == "missing"


def test_a_trial_of_the_slower_side_does_not_describe_a_case():
    trial, usual = (
        SimpleNamespace(reason=Standing(side, True, (2, 1), (True, True)).told("a GPU", 1))
        for side in (False, True)
    )
    scheduler, later = SimpleNamespace(report=trial), iter([trial, usual])
    assert usual_report(scheduler, lambda: setattr(scheduler, "report", next(later))) is usual


def test_float16_may_be_rounded_once_but_not_summed_as_it_is():
    product = CheckedProduct.gaussian(Shape(8, 8, 4096, "float16"))
    terms = product.a.T[:, :, None].astype("float32") * product.b[:, None, :]
    rounded_once = product.error(terms.sum(axis=0).astype("float16"))
    summed_narrow = product.error(terms.astype("float16").cumsum(axis=0)[-1])
    assert rounded_once < product.shape.tolerance < summed_narrow


def test_a_float64_error_is_measured_against_the_exact_product():
    product = product_of(Shape(5, 6, 700, "float64"))
    exactly = np.vectorize(Fraction, otypes=[object])
    exact = exactly(product.a) @ exactly(product.b)
    for answer in (exact.astype(float), product.a @ product.b):
        squares = ((exactly(answer) - exact) ** 2).sum() / (exact**2).sum()
        assert product.error(answer) == pytest.approx(float(squares) ** 0.5, rel=1e-3, abs=0)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_an_integer_answer_must_be_exact(dtype):
    product = product_of(IntegerShape(150, 140, 300, dtype))
    answer = np.matmul(product.a, product.b, dtype=product.out.dtype)
    assert product.error(answer) == product.shape.tolerance == 0
    answer[-1, 77] += 1
    assert product.error(answer) > 0


def test_a_sweep_finds_the_peak_and_stops_beyond_it():
    seconds = {1024: 9.0, 2048: 3.0, 4096: 2.0, 8192: 2.2, 16384: 4.0}
    assert list(sweep(list(seconds), 8000, seconds.get)) == [8192, 16384, 4096, 2048]


@pytest.mark.parametrize(
    ("seconds", "hopeless_seconds", "runs", "calls"),
    [
        ([9, 3], 4, (3,) * 5, 6),
        ([9, 3], 2, (3,), 2),
        ([9, 0.25, 0.125], 2, (0.125,) * 5, 20),
        ([9, 1, 0.25], 2, (0.25,) * 5, 16),
    ],
    ids=["long", "long and hopeless", "brief", "after a stall"],
)
def test_the_runs_that_count(monkeypatch, seconds, hopeless_seconds, runs, calls):
    product, spent = CheckedProduct.gaussian(Shape(4, 4, 4)), []

    def multiply():
        spent.append(seconds[min(len(spent), len(seconds) - 1)])
        return np.matmul(product.a, product.b, product.out)

    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    timing = Stopwatch(5, hopeless_seconds, burst_seconds=0.5).time(product, multiply)
    assert (timing.status, timing.runs, len(spent)) == ("ok", runs, calls)


def test_factorizations_are_timed_on_the_device_and_beside_lapack(device, tmp_path, monkeypatch):
    monkeypatch.setattr(linalg, "let_blas_rest", lambda: None)
    monkeypatch.setattr("hetmm.tuning.operations._BRIEF_SECONDS", 0)
    cases = "solve-64-small", "*kernel", "*cho_solve", "eigh-*-c*", "svd-65536x1024"
    flags = "--scale", "0.004", "--devices", str(device), "--no-cpu", "--without", "cuSOLVER"
    assert linalg.main([*flags, "--json", str(tmp_path / "x.json"), "--cases", *cases]) == 0
    rows = json.loads((tmp_path / "x.json").read_text())["rows"]
    assert len(rows) == 10
    assert all("leaves" in row["hetmm"]["ran_on"] for row in rows)
    assert sum("LAPACK" in row for row in rows) == 8
