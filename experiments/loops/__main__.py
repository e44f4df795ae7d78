"""Time ordinary loops against NumPy, at default settings. Figures are our speed over NumPy's.

    processes  each loop for 3 s as a new process, and as many rounds under `hetmm run`
    started    in one process whose devices have started, taking turns with NumPy

A loop is named as KIND:N:DTYPE, and experiments/loops/program.py has the kinds. Times are totals,
so every stall counts. The answers are compared.

    python -m experiments.loops processes started
    python -m experiments.loops started --devices 0 --loops all_new_shapes:700:float32
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import hetmm
from experiments.command import ROOT, Parser, compile_as_installed
from experiments.loops import program
from experiments.records import RESULTS, Record, Row, markdown
from hetmm.tuning.flags import device_indices

_PROCESSES = (
    *("products:256:float32", "products:512:float64", "products:1536:float64"),
    *("network:1024:float32", "with_lapack:768:float64", "with_lapack:1536:float32"),
    *("with_vectors:1280:float32", "new_shapes:1024:float32", "new_shapes:2048:float64"),
)
_STARTED = (
    *(f"products:{n}:float32" for n in (256, 512, 1024, 2048)),
    *(f"after_blas:{n}:float32" for n in (1280, 1536)),
    *("all_new_shapes:700:float32", "all_new_shapes:2048:float32"),
    *("gram:1024:float64", "thin:4096:float32"),
)
_TURNS = 9  # of each side, after one that is not timed


def processes(loop: str, arguments: argparse.Namespace) -> Row:
    def run(prefix: Sequence[str], rounds: int) -> dict[str, Any]:
        words = [program.__file__, *loop.split(":"), str(rounds), str(arguments.seconds)]
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, *prefix, *words], cwd=ROOT)
        return json.loads(output) | {"seconds": time.perf_counter() - start}

    runner = ["-m", "hetmm", "run"]
    if arguments.devices is not None:
        runner += ["--devices", ",".join(map(str, arguments.devices)) or "none"]
    runs = [(x := run([], 0), run(runner, x["rounds"])) for _ in range(arguments.repeats)]
    return {
        "status": _status(*(each["sample"] for each in runs[0])),
        "numpy_seconds": statistics.median(x["late_seconds"] / x["rounds"] * 2 for x, _ in runs),
        "second_half": statistics.median(x["late_seconds"] / y["late_seconds"] for x, y in runs),
        "whole_process": statistics.median(x["seconds"] / y["seconds"] for x, y in runs),
    }


def started(loop: str, arguments: argparse.Namespace) -> Row:
    kind, n, dtype = loop.split(":")
    plain, rounds = program.step_of(kind, int(n), dtype), 0
    stop = time.perf_counter() + arguments.seconds / (3 * (_TURNS + 1))
    while time.perf_counter() < stop:
        plain(rounds := rounds + 1)

    def timed(step: program.Step, turn: int) -> float:
        start = time.perf_counter()
        for number in range(turn * rounds, (turn + 1) * rounds):
            step(number)
        return time.perf_counter() - start

    with hetmm.Scheduler(arguments.devices) as scheduler:
        scheduler.warm()
        ours, turns = program.step_of(kind, int(n), dtype, scheduler.matmul), []
        for turn in range(_TURNS + 1):
            times = [timed(plain, turn), timed(ours, turn)]
            with hetmm.accelerate(scheduler):
                turns.append([*times, timed(plain, turn + _TURNS + 1)])
        status = _status(program.sample(plain(0)), program.sample(ours(0)))
        numpys, called, hooked = np.sum(turns[1:], axis=0).tolist()
        return {
            "status": status,
            "numpy_seconds": numpys / (_TURNS * rounds),
            "matmul": numpys / called,
            "accelerate": numpys / hooked,
            "reason": scheduler.report.reason,
        }


def _status(expected: list[float], found: list[float]) -> str:
    return "ok" if np.allclose(found, expected, 0, 1e-4 * np.abs(expected).max()) else "wrong"


def _rows(part: str, arguments: argparse.Namespace) -> Iterator[Row]:
    measure, loops, _ = _PARTS[part]
    for loop in arguments.loops or loops:
        print(row := {"loop": loop, **measure(loop, arguments)}, flush=True)
        yield row


def _table(record: Record, columns: Sequence[str]) -> str:
    rows = record.where()
    lines = [
        (x["loop"], f"{1e3 * x['numpy_seconds']:.2f} ms", *(f"{x[y]:.2f}" for y in columns))
        for x in rows
    ]
    means = (f"{statistics.geometric_mean(x[y] for x in rows):.2f}" for y in columns)
    headings = "loop", "NumPy's round", *(name.replace("_", " ") for name in columns)
    return markdown(headings, [*lines, ("geometric mean", "", *means)])


_PARTS = {
    "processes": (processes, _PROCESSES, ("second_half", "whole_process")),
    "started": (started, _STARTED, ("matmul", "accelerate")),
}


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.loops", __doc__)
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    parser.add_argument("--loops", nargs="+", help="in place of each part's own")
    parser.add_argument("--devices", type=device_indices, help="by default, every GPU")
    parser.add_argument("--seconds", type=float, default=3.0, help="of NumPy's, for each loop")
    parser.add_argument("--repeats", type=int, default=1, help="of each process; the median counts")
    parser.add_output("--results", RESULTS / "loops", "FOLDER", "a file for each part")
    arguments, all_right = parser.parse_args(argv), True
    compile_as_installed()
    for part in arguments.parts:
        path = arguments.results / f"{part}.json"
        record = Record.collect(path, parser.command(argv), _rows(part, arguments))
        print(_table(record, _PARTS[part][2]))
        all_right &= record.all_right
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
