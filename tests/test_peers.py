"""The peer benchmark, shrunk until it runs anywhere."""

import json

from experiments.peers import __main__ as benchmark
from experiments.peers.cases import all_cases
from experiments.peers.libraries import time_numpy
from experiments.peers.sweep import sweep
from experiments.stopwatch import Missing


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
    for case in cases.values():
        engines = case["hetmm"]["last_report"]["engines"]
        assert any(engine["kind"] == "opencl" and engine["launches"] for engine in engines)
    statuses = {name: peer["status"] for name, peer in cases["gram"]["peers"].items()}
    assert statuses == {"absent": "missing", "broken": "failed", "idle": "wrong", "NumPy": "ok"}
    assert cases["gram"]["baseline"] == "NumPy"


def test_a_sweep_finds_the_peak_and_stops_beyond_it():
    seconds = {1024: 9.0, 2048: 3.0, 4096: 2.0, 8192: 2.2, 16384: 4.0}
    assert list(sweep(list(seconds), 8000, seconds.get)) == [8192, 16384, 4096, 2048]
