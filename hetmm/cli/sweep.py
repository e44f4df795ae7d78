"""Time products under each value of a threshold, beside the cost model's choice."""

from __future__ import annotations

import argparse
import importlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import hetmm
from hetmm import units
from hetmm.cli.files.replacing import replacing, writable
from hetmm.host import processor
from hetmm.tuning import plots, sweep_views
from hetmm.tuning.benchmark import Row, Shape
from hetmm.tuning.flags import (
    add_operation_flag,
    scheduler_options,
    size,
    sizes_given,
    whole_number,
)
from hetmm.tuning.output import show
from hetmm.tuning.sweep import LABELS, Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("threshold", choices=("recursion-point", "k0", "k1"), help="the one to vary")
    add(
        "sizes",
        nargs="*",
        default=[],
        metavar="SIZE",
        type=size,
        help="N or MxNxK (default: squares that take the devices under a second)",
    )
    add(
        "--values",
        nargs="+",
        default=[],
        metavar="N",
        type=whole_number,
        help="to try (default: the longest edge and three halvings; for K0 and K1, the sizes)",
    )
    add(
        "--dtype",
        action="append",
        choices=("float32", "float64"),
        help="give it twice for both (default: float32 for a product, and otherwise float64)",
    )
    add_operation_flag(parser)
    add("-o", "--output", type=Path, metavar="FILE.json", help="save every measurement")
    add("--plot", type=Path, metavar="FILE.png", help="draw them; needs hetmm[plot]")


def run(arguments: argparse.Namespace) -> None:
    _check_outputs(arguments.output, arguments.plot)
    sweep = Sweep(
        arguments.threshold.replace("-", "_"),
        scheduler_options(arguments),
        sizes_given(arguments),
        arguments.values,
        arguments.dtype or ["float32" if arguments.operation == "matmul" else "float64"],
        arguments.operation,
    )
    heading, rows = sweep.heading(), list[Row]()
    try:
        _measure(sweep, rows)
    finally:  # whatever ends the sweep, what it has measured is kept
        if rows:
            _deliver(heading | {"complete": len(rows) == len(sweep)}, rows, arguments)


def _check_outputs(data: Path | None, plot: Path | None) -> None:
    for path in filter(None, (data, plot)):
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        writable(path)
    if plot is None:
        return
    if plot.suffix.lower() != ".png":
        raise ValueError(f"the plot is a PNG, so {plot} must end in .png")
    if data and data.resolve() == plot.resolve():
        raise ValueError(f"-o and --plot both name {plot}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ValueError("--plot needs Matplotlib: pip install 'hetmm[plot]'") from error


def _measure(sweep: Sweep, rows: list[Row]) -> None:
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with console.status("Measuring"):
        for row in sweep:
            rows.append(row)
            value = "not given" if row["value"] is None else row["value"]
            console.print(
                f"{len(rows)}/{len(sweep)}  {Shape.of(row)} {row['dtype']}, "
                f"{LABELS[sweep.threshold]} {value}: {units.seconds(row['seconds'])}"
            )


def _deliver(heading: Row, rows: Sequence[Row], arguments: argparse.Namespace) -> None:
    """The table, the data and the plot. Each is attempted, though another fails."""
    host = f"{processor.cores()} cores of {processor.name()}"

    def save_data() -> None:
        record = {"version": hetmm.__version__, "host": host, **heading, "rows": rows}
        with replacing(arguments.output) as draft:
            draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        show(f"Saved {arguments.output}")

    def save_plot() -> None:
        with replacing(arguments.plot) as draft:
            plots.save(sweep_views.draw(heading, rows, host), draft)
        show(f"Saved {arguments.plot}")

    with ExitStack() as afterwards:
        if arguments.plot:
            afterwards.callback(save_plot)
        if arguments.output:
            afterwards.callback(save_data)
        show(*sweep_views.tabulate(heading, rows))
