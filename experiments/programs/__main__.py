"""Time ordinary programs of statistics, machine learning and physics without hetmm and with it.

The two sides take turns, and their answers are compared. `warm` times the computation alone, under
hetmm.accelerate with the devices started. `whole` times the process, under `hetmm run`.

    python -m experiments.programs
    python -m experiments.programs --only warm --programs kinship full_pca --summaries
    python -m experiments.programs --least-seconds 20
    python -m experiments.programs --scale 0.05 --devices 0 --no-cpu
"""

from __future__ import annotations

import argparse
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import hetmm
from experiments.command import Parser, compile_as_installed
from experiments.programs import timing
from experiments.records import RESULTS, Record, Row, markdown
from hetmm.tuning.flags import add_scheduler_flags, positive_number, scheduler_options

FACTORING = (
    "mixed_model",
    "gaussian_process",
    "kernel_ridge",
    "least_squares",
    "standard_errors",
    "discriminant",
    "full_pca",
    "kinship",
    "complex_system",
    "propagator",
)
PROGRAMS = (*FACTORING, "einsum", "corrcoef", "nmf", "kmeans", "kalman")
"""The last two have no large call that hetmm can reach."""

_MODES = ("warm", "whole")
_GROWTH, _MARGIN = 2.5, 1.2  # a program's time is between the square and the cube of its scale
_HEADINGS = ("Program", "Timed", "Without", "With", "Gain", "In hetmm", "Kernels", "Difference")


def main(argv: Sequence[str]) -> int:
    """Returns 1 if a program failed or its two answers differed."""
    parser = _parser()
    flags = parser.parse_known_args(argv)[1]  # kept as typed, to be passed on to `hetmm run`
    add_scheduler_flags(parser)
    arguments = parser.parse_args(argv)
    print(markdown(_HEADINGS, [], text=2), flush=True)
    record = Record.collect(arguments.json, parser.command(argv), _rows(arguments, flags))
    for mode in record.distinct("mode"):
        gains = {row["program"]: row["gain"] for row in record.where(mode=mode)}
        print(f"{mode}: {_averages(list(gains.values()))}")
        if factoring := [gains[name] for name in FACTORING if name in gains]:
            print(f"{mode}, those that factor: {_averages(factoring)}")
    return 0 if record.all_right else 1


def _averages(gains: Sequence[float]) -> str:
    mean, median = statistics.geometric_mean(gains), statistics.median(gains)
    return f"geometric mean {mean:.2f}, median {median:.2f}, worst {min(gains):.2f} of {len(gains)}"


def _rows(arguments: argparse.Namespace, flags: Sequence[str]) -> Iterator[Row]:
    known_seconds: dict[str, float] = {}  # NumPy's, at the scale that was given

    def rows(mode: str, measure: Callable[..., Row], how: object) -> Iterator[Row]:
        def at(name: str, scale: float) -> Row:
            turns = [measure(name, scale, how) for _ in range(arguments.repeats)]
            return {"scale": scale, **_medians(turns)}

        for name in arguments.programs:
            row: Row = {"program": name, "mode": mode}
            least = arguments.least_seconds if mode == "whole" and name in FACTORING else 0
            try:
                row |= _lasting(partial(at, name), least, arguments.scale, known_seconds.get(name))
                known_seconds[name] = row["plain_seconds"]
            except Exception:  # one program's failure must not cost the others' figures
                traceback.print_exc()
                row["status"] = "failed"
            print(f"| {name} | {mode} | {' | '.join(_figures(row))} |", flush=True)
            if arguments.summaries:
                print(row.get("summary", ""), file=sys.stderr)
            yield row

    if arguments.only != "whole":
        with hetmm.Scheduler(**scheduler_options(arguments)) as scheduler:
            timing.warm_up(scheduler, arguments.scale)
            yield from rows("warm", timing.warm, scheduler)
    if arguments.only != "warm":
        compile_as_installed()
        yield from rows("whole", timing.whole, flags)


def _lasting(at: Callable[[float], Row], least: float, scale: float, seconds: float | None) -> Row:
    """The row at a scale where NumPy takes `least` seconds. At this one it took `seconds`."""
    while True:
        if seconds and seconds < least:
            scale *= (_MARGIN * least / seconds) ** (1 / _GROWTH)
        if (seconds := (row := at(scale))["plain_seconds"]) >= least:
            return row


def _medians(turns: Sequence[Row]) -> Row:
    """Of each side's times. The rest is from the turn whose answers were furthest apart."""
    plain, ours = (
        statistics.median(turn[side] for turn in turns)
        for side in ("plain_seconds", "hetmm_seconds")
    )
    worst = max(turns, key=lambda turn: (turn["status"] == "wrong", turn["difference"]))
    return worst | {"plain_seconds": plain, "hetmm_seconds": ours, "gain": plain / ours}


def _figures(row: Row) -> list[str]:
    if row["status"] == "failed":
        return [*[""] * 5, "failed"]
    return [
        f"{row['plain_seconds']:.2f} s",
        f"{row['hetmm_seconds']:.2f} s",
        f"{row['gain']:.2f}",
        f"{row['share']:.0%}",
        str(row["launches"]),
        f"{row['difference']:.0e}" + " (wrong)" * (row["status"] == "wrong"),
    ]


def _parser() -> Parser:
    parser = Parser("experiments.programs", __doc__)
    parser.add_argument(
        "--programs",
        nargs="+",
        choices=PROGRAMS,
        default=PROGRAMS,
        metavar="NAME",
        help=f"run only these (default: all) among {', '.join(PROGRAMS)}",
    )
    parser.add_argument("--only", choices=_MODES, help="time in this way alone (default: both)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_argument(
        "--least-seconds",
        type=float,
        default=0.0,
        help="as whole processes, enlarge the programs that factor until NumPy takes so long",
    )
    parser.add_argument(
        "--repeats", type=positive_number, default=1, help="the median counts (default: 1)"
    )
    parser.add_argument("--summaries", action="store_true", help="print hetmm's summary of each")
    parser.add_output("--json", RESULTS / "programs.json", "FILE", "where the figures go")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
