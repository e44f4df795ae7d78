"""Multiply two .npy files of any size, by numpy.matmul's rules, into a third."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import hetmm
from hetmm.cli import npy
from hetmm.cli.options import scheduler_options
from hetmm.cli.output import format_engines, format_seconds, format_teraflops, show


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


def run(arguments: argparse.Namespace) -> None:
    a, b = npy.read(arguments.a), npy.read(arguments.b)
    try:
        shape = _product_shape(a.shape, b.shape)
    except ValueError as reason:
        operands = f"{arguments.a} {a.shape} by {arguments.b} {b.shape}"
        raise ValueError(f"cannot multiply {operands}: {reason}") from None
    dtype = np.result_type(a.dtype, b.dtype)

    with (
        _unwinding_on_sigterm(),
        hetmm.Scheduler(progress=arguments.progress, **scheduler_options(arguments)) as scheduler,
        npy.create(arguments.output, shape, dtype) as c,
    ):
        scheduler.matmul(a, b, out=c)
        report = scheduler.report

    rate = format_teraflops(2 * c.size * a.shape[-1], report.seconds)
    show(
        f"{arguments.output}: {dtype} {shape} in {format_seconds(report.seconds)}, {rate} TFLOP/s",
        f"ran on {format_engines(report)}",
    )


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError("a scalar is not a matrix or a vector")
    k, *columns = b[-2:]
    if a[-1] != k:
        raise ValueError(f"the inner dimensions {a[-1]} and {k} differ")
    try:
        stack = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the stacks {a[:-2]} and {b[:-2]} do not broadcast") from None
    return (*stack, *a[-2:-1], *columns)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Make a plain `kill` raise SystemExit, so that the unfinished result is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
