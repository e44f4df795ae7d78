"""Time hetmm beside NumPy on Gaussian matrices, and check both answers."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterable, Iterator, Sequence

from rich.live import Live

import hetmm
from hetmm.tuning.benchmark import Row, Shape, let_blas_rest
from hetmm.tuning.flags import add_operation_flag, scheduler_options, size, sizes_given
from hetmm.tuning.operations import checked
from hetmm.tuning.output import console, show, table
from hetmm.units import format_teraflops

# Round and awkward sizes in turn, as (m, n, k), in order of work.
_LADDER = (
    (512, 512, 512),
    (1023, 1023, 1023),
    (3001, 509, 2050),
    (2048, 2048, 2048),
    (4097, 4097, 4097),
    (8192, 8192, 8192),
    (16384, 16384, 16384),
)
_LONGEST_RUN_SECONDS = 5.0  # the ladder ends before a size that is expected to take longer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sizes",
        nargs="*",
        metavar="SIZE",
        type=size,
        help="N or MxNxK (default: growing sizes, until one takes seconds)",
    )
    add_operation_flag(parser)
    parser.add_argument(
        "--dtype",
        choices=("float32", "float64", "complex64", "complex128"),
        help="(default: float32 for a product, and otherwise float64)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> None:
    operation, sizes = arguments.operation, sizes_given(arguments)
    is_product = operation == "matmul"
    dtype = arguments.dtype or ("float32" if is_product else "float64")
    ladder = [x for x in _LADDER if is_product or x[0] == x[1]]
    shapes = [Shape(*each, dtype, operation=operation) for each in sizes or ladder]
    with hetmm.Scheduler(**scheduler_options(arguments)) as scheduler:
        scheduler.warm()
        rows = _race(scheduler, shapes, math.inf if sizes else _LONGEST_RUN_SECONDS)
        if arguments.json:
            show(json.dumps({"version": hetmm.__version__, "rows": list(rows)}, indent=2))
        elif is_product:
            show(f"{dtype}, host to host, warm. Errors are relative to float64.", "")
            _tabulate("m×n×k", rows)
        else:
            show(f"{operation} in {dtype}, host to host, warm. Errors are residuals.", "")
            _tabulate("m×n", rows)


def _race(
    scheduler: hetmm.Scheduler, shapes: Sequence[Shape], longest_seconds: float
) -> Iterator[Row]:
    seconds_per_flop = 0.0
    for shape in shapes:
        if shape.flops * seconds_per_flop > longest_seconds:
            return
        problem = checked(shape)
        ours, numpys = problem.score_on(scheduler), problem.score_numpy()
        let_blas_rest()
        sides = {"hetmm": ours, "numpy": numpys, "ratio": numpys["seconds"] / ours["seconds"]}
        yield shape.as_row() | sides
        seconds_per_flop = max(ours["seconds"], numpys["seconds"]) / shape.flops


def _tabulate(sizes: str, rows: Iterable[Row]) -> None:
    headings = (sizes, "hetmm\nTFLOP/s", "error", "NumPy\nTFLOP/s", "error", "ratio", "ran on")
    results = table(*headings, text=("ran on",))
    try:
        with Live(results, console=console(), auto_refresh=False, transient=True) as live:
            for row in rows:
                shape = Shape.of(row)
                cells: list[str] = []
                for side in row["hetmm"], row["numpy"]:
                    cells += format_teraflops(shape.flops, side["seconds"]), f"{side['error']:.1e}"
                results.add_row(str(shape), *cells, f"{row['ratio']:.2f}", row["hetmm"]["ran_on"])
                live.refresh()
    finally:  # Ctrl-C at a long size must not wipe the others
        if results.row_count:
            show(results)
