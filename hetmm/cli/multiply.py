"""Multiply two .npy files of any size, by numpy.matmul's rules, into a third."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hetmm
from hetmm import units
from hetmm.cli import npy
from hetmm.operands.arguments import check_shapes, result_dtype
from hetmm.tuning.flags import scheduler_options
from hetmm.tuning.output import format_engines, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A.npy", type=Path, help="the left operand")
    parser.add_argument("b", metavar="B.npy", type=Path, help="the right operand")
    parser.add_argument(
        "-o",
        "--output",
        metavar="C.npy",
        type=Path,
        required=True,
        help="the result, which appears whole or not at all; it may name an operand",
    )
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default=sys.stderr.isatty(),
        help="draw a progress bar (default: on a terminal)",
    )
    parser.add_argument(
        "--mpi", action="store_true", help="under mpiexec, share the rows among the ranks"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.mpi:
        with _unwinding_on_sigterm():
            _run_on_ranks(arguments)
        return
    a, b = npy.read(arguments.a), npy.read(arguments.b)
    shape = check_shapes(a.shape, b.shape, out=None).result
    dtype = result_dtype(a.dtype, b.dtype, out=None)

    with (
        _unwinding_on_sigterm(),
        hetmm.Scheduler(progress=arguments.progress, **scheduler_options(arguments)) as scheduler,
        npy.create(arguments.output, shape, dtype) as c,
    ):
        scheduler.matmul(a, b, out=c)
        report = scheduler.report

    rate = units.format_teraflops(2 * c.size * a.shape[-1], report.seconds)
    show(
        f"{arguments.output}: {dtype} {shape} in {units.seconds(report.seconds)}, {rate} TFLOP/s",
        f"ran on {format_engines(report)}",
    )


def _run_on_ranks(arguments: argparse.Namespace) -> None:
    try:
        from hetmm.cli import multiply_mpi
    except ImportError as error:
        raise ValueError(error) from error
    multiply_mpi.run(arguments)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Make a plain `kill` raise SystemExit, so that the unfinished result is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
