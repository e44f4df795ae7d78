"""Times strong and weak scaling on this machine, and writes the data and a plot."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from experiments import records
from experiments.command import Parser
from experiments.ladder.rungs import RUNGS
from experiments.records import IMAGES, Record, Row
from experiments.scaling import figures, launcher
from experiments.scaling.workload import Workload
from hetmm.tuning import plots
from hetmm.tuning.flags import add_scheduler_flags, positive_number, scheduler_options

_LIMIT_SECONDS = 900


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    workload = Workload(
        *(arguments.size, arguments.dtype, arguments.repeats, arguments.threads, arguments.local),
        scheduler_options(arguments),
    )
    print(f"The load average is {os.getloadavg()[0]:.1f}. Timings need an idle machine.")
    name = "-".join(filter(None, ("scaling", workload.local)))
    record = Record.collect(
        (arguments.output or arguments.results) / f"{name}.json",
        parser.command(sys.argv[1:]),
        _measure(workload, sorted({1, *arguments.ranks}), arguments.dask and not workload.local),
    )
    print(_table(record))
    caption = (
        f"n = {workload.size}, {workload.dtype}; local multiply: {workload.local or 'hetmm'}; "
        f"threads for each rank: {workload.threads}; {record.host}"
    )
    plots.save(
        figures.scaling(record, caption), (arguments.output or arguments.images) / f"{name}.png"
    )


def _parser() -> Parser:
    parser = Parser("experiments.scaling", __doc__)
    parser.add_argument("--size", type=positive_number, default=4096)
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--ranks", type=positive_number, nargs="+", default=[2], help="besides 1")
    parser.add_argument("--threads", type=positive_number, default=1, help="of BLAS, on each rank")
    parser.add_argument("--repeats", type=positive_number, default=15, help="Dask does a third")
    parser.add_argument("--local", choices=RUNGS, metavar="NAME", help="a rung of the ladder")
    parser.add_argument("--no-dask", dest="dask", action="store_false", help="implied by --local")
    parser.add_output("--results", records.RESULTS, "DIR", "for the JSON")
    parser.add_output("--images", IMAGES, "DIR", "for the plot")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="for both")
    add_scheduler_flags(parser)
    return parser


def _measure(workload: Workload, counts: list[int], with_dask: bool) -> Iterator[Row]:
    """Efficiency is against the fastest algorithm on one rank, so none gains by a slow start."""
    for ranks in counts:
        rows = _on_mpi(workload, ranks)
        if with_dask:
            from experiments.scaling import on_dask

            rows += on_dask.measure(workload, ranks)
        rows = [_median(row) for row in rows]
        if ranks == 1:
            alone = min(row["seconds"] for row in rows)
        for row in rows:
            ideal = alone / ranks if row["scaling"] == "strong" else alone
            yield row | {"ranks": ranks, "efficiency": ideal / row["seconds"]}


def _on_mpi(workload: Workload, ranks: int) -> list[Row]:
    program = ("-m", "mpi4py", "-m", "experiments.scaling.on_mpi", json.dumps(asdict(workload)))
    job = launcher.run_python(ranks, program, _LIMIT_SECONDS, **workload.environment())
    if job.returncode:
        raise SystemExit(job.stderr)
    return json.loads(job.stdout.splitlines()[-1])


def _median(row: Row) -> Row:
    """With the figures of its median run, which add up, and only the total of each other run."""
    runs = sorted(row["runs"], key=lambda run: run["seconds"])
    return row | runs[len(runs) // 2] | {"runs": [run["seconds"] for run in row["runs"]]}


def _table(record: Record) -> str:
    lines = [
        (
            algorithm,
            *(
                f"{row['seconds']:.3f} s ({row['efficiency']:.0%})"
                for row in record.where(algorithm=algorithm)
                if (row["scaling"], row["ranks"]) != ("weak", 1)
            ),
        )
        for algorithm in record.distinct("algorithm")
    ]
    several = record.distinct("ranks")[1:]
    headings = [f"{ranks} ranks, {kind}" for ranks in several for kind in ("strong", "weak")]
    return records.markdown(["Algorithm", "1 rank", *headings], lines)


if __name__ == "__main__":
    main()
