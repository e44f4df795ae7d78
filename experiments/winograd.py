"""Speed and error against the levels of Winograd's recursion, for well and badly scaled input.

    python -m experiments.winograd cpu --sizes 8192 16384
    python -m experiments.winograd gpu --sizes 32768
    python -m experiments.winograd --replot --publish

`cpu` is compared with NumPy, and `gpu` with hetmm's own classic product.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import hetmm
from experiments.command import Parser
from experiments.records import IMAGES, RESULTS, Record, Row
from hetmm.tuning import plots
from hetmm.tuning.benchmark import CheckedProduct, Shape
from hetmm.tuning.flags import device_indices, positive_number
from hetmm.tuning.output import format_engines

_PLACES = ("cpu", "gpu")
_ERROR_SIZE = 1024
_GROWTH_PER_LEVEL = 4.5  # of the normwise bound
_DECADES = {"well scaled": 0, "badly scaled": 3}


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    options: dict[str, Any] = {"devices": []}
    if arguments.place == "gpu":
        options = {"devices": arguments.devices, "use_cpu": False}
    for n in arguments.sizes:
        yield from _speeds(CheckedProduct.gaussian(Shape(n, n, n)), arguments, options)
    for levels in range(max(arguments.levels) + 1):
        with hetmm.Scheduler(winograd=levels, **options) as scheduler:
            for scaling, decades in _DECADES.items():
                error = _worst_error(scheduler, min(_ERROR_SIZE, *arguments.sizes), decades)
                yield {"levels": levels, "scaling": scaling, "worst_error": error}


def _speeds(
    product: CheckedProduct, arguments: argparse.Namespace, options: dict[str, Any]
) -> Iterator[Row]:
    baseline = None
    for levels in (0, *arguments.levels):
        with hetmm.Scheduler(winograd=levels, **options) as scheduler:
            numpy = arguments.place == "cpu" and not levels
            matmul: Callable[..., Any] = np.matmul if numpy else scheduler.matmul
            multiply = partial(matmul, product.a, product.b, product.out)
            if arguments.place == "gpu":  # a run on the CPU is long enough to warm itself
                multiply()
            times, errors = zip(
                *(product.attempt(multiply) for _ in range(arguments.repeats)), strict=True
            )
            ran_on = "NumPy" if numpy else format_engines(scheduler.report)
        seconds, error = statistics.median(times), max(errors)
        baseline = baseline or seconds
        right = error <= product.shape.tolerance * _GROWTH_PER_LEVEL**levels
        figures = f"{seconds:.3f} s, {baseline / seconds:.3f}×, error {error:.1e}"
        print(f"{product.shape}, {levels} levels: {figures}", flush=True)
        yield {
            "n": product.shape.n,
            "levels": levels,
            "status": "ok" if right else "wrong",
            "runs": times,
            "speed_up": baseline / seconds,
            "error": error,
            "ran_on": ran_on,
        }


def _worst_error(scheduler: hetmm.Scheduler, n: int, decades: int) -> float:
    """The largest error of an entry, in units of eps·|A||B|."""
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, n, n), np.float32)
    rows, columns = (10 ** random.uniform(-decades, decades, (2, n))).astype(np.float32)
    a, b = a * rows[:, np.newaxis], b * columns
    wide = a.astype(np.float64)
    scale = np.finfo(np.float32).eps * (abs(wide) @ abs(b))
    return float((abs(scheduler.matmul(a, b) - wide @ b) / scale).max())


def draw(records: dict[str, Record]) -> Any:
    captions = [
        f"{place}: {record.distinct('ran_on')[-1] if place == 'gpu' else record.host}"
        for place, record in records.items()
    ]
    title = "Winograd's recursion: speed and error by level"
    figure, (speed, error) = plots.figure(
        title,
        f"float32; badly scaled: rows and columns by 10⁻³ to 10³.\n{'; '.join(captions)}",
        columns=2,
    )
    for place, record in records.items():
        for n in record.distinct("n"):
            rows = record.where(n=n)
            speed.plot(*_series(rows, "speed_up"), "o-", label=f"{place}, n={n}")
        for scaling in record.distinct("scaling"):
            rows = record.where(scaling=scaling)
            error.semilogy(*_series(rows, "worst_error"), "o-", label=f"{place}, {scaling}")
    speed.set(ylabel="speed-up over NumPy (cpu), 0 levels (gpu)")
    error.set(ylabel=f"worst entry's error ÷ eps·|A||B|, n={_ERROR_SIZE}")
    for panel in (speed, error):
        panel.set_xlabel("levels")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.legend()
    return figure


def _series(rows: Sequence[Row], field: str) -> tuple[list[int], list[float]]:
    return [row["levels"] for row in rows], [row[field] for row in rows]


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.winograd", __doc__)
    add = parser.add_argument
    add("place", nargs="?", choices=_PLACES, default="cpu", help="where the leaves run")
    add("--sizes", nargs="+", type=positive_number, default=[8192], metavar="N")
    add("--levels", nargs="+", type=positive_number, default=[1, 2, 3], metavar="L")
    add("--repeats", type=positive_number, default=3)
    add("--devices", type=device_indices, metavar="0,1", help="default: all GPUs")
    parser.add_output("--results", RESULTS, "DIR", "for the JSON")
    parser.add_output("--images", IMAGES, "DIR", "for the plot")
    add("--replot", action="store_true", help="measure nothing: read the JSON")
    arguments = parser.parse_args(argv)

    paths = {place: arguments.results / f"winograd-{place}.json" for place in _PLACES}
    if not arguments.replot:
        command = parser.command(argv)
        Record.collect(paths[arguments.place], command, measure(arguments))
    records = {place: Record.read(path) for place, path in paths.items() if path.exists()}
    if not records:
        parser.error(f"there is nothing to plot in {arguments.results}")
    plots.save(draw(records), arguments.images / "winograd.png")
    return 0 if all(record.all_right for record in records.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
