"""Multiply arrays of any size in .npy, .npz, HDF5 or Zarr files, by numpy.matmul's rules."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

import hetmm
from hetmm import units
from hetmm.cli import files
from hetmm.cli.factors import Factors
from hetmm.cli.files.location import Allocate
from hetmm.cli.sums import Sums, in_fitting_type
from hetmm.tuning.flags import scheduler_options
from hetmm.tuning.output import format_engines, show

_ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = "x.npy, x.npz:name, x.h5:/path or x.zarr"
    parser.add_argument("a", metavar="A", type=files.locate, help=f"the left operand: {forms}")
    parser.add_argument("b", metavar="B", type=files.locate, help="the right operand")
    parser.add_argument(
        "-o",
        "--output",
        metavar="C",
        type=files.locate,
        required=True,
        help="the result, which appears whole or not at all; it may name an operand",
    )
    parser.add_argument("--transpose-a", action="store_true", help="swap A's last two axes")
    parser.add_argument("--transpose-b", action="store_true", help="swap B's last two axes")
    parser.add_argument(
        "--dtype",
        type=_numeric_type,
        metavar="TYPE",
        help="the type of the sums and the result (default: NumPy's, or wider if they need it)",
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
    with _unwinding_on_signals():
        if arguments.mpi:
            _run_on_ranks(arguments)
        else:
            in_fitting_type(lambda dtype: _run_here(arguments, dtype))


def _run_here(arguments: argparse.Namespace, dtype: np.dtype | None) -> None:
    with files.write(arguments.output) as allocate:
        summary = _multiply(arguments, allocate, dtype)
    show(*summary)


def _multiply(
    arguments: argparse.Namespace, allocate: Allocate, settled: np.dtype | None
) -> tuple[str, str]:
    """Every map and operand is closed with this call, and so before the result takes its place."""
    options = scheduler_options(arguments)
    with ExitStack() as stack:
        sums = Sums(factors := Factors(arguments, stack))
        scheduler = stack.enter_context(hetmm.Scheduler(progress=arguments.progress, **options))
        dtype = sums.first_type() if settled is None else settled
        c = allocate(factors.shape, dtype)
        with np.errstate(all="ignore"):  # `sums` deals with overflow
            if dtype == factors.promoted:
                scheduler.matmul(*factors.operands, out=c)
            else:
                scheduler.gemm(*factors.operands, c, beta=0)
        report = scheduler.report
        if settled is None:
            sums.check(c)
    if isinstance(c, np.memmap):
        c.flush()
    seconds = units.seconds(report.seconds)
    rate = units.format_teraflops(factors.flops, report.seconds)
    return (
        f"{arguments.output}: {dtype} {factors.shape} in {seconds}, {rate} TFLOP/s",
        f"ran on {format_engines(report)}",
    )


def _numeric_type(text: str) -> np.dtype:
    with suppress(TypeError, SyntaxError):
        if np.dtype(text).kind in "biufc":
            return np.dtype(text).newbyteorder("=")
    raise argparse.ArgumentTypeError(f"{text!r} is not a numeric type, such as float32 or int64")


def _run_on_ranks(arguments: argparse.Namespace) -> None:
    try:
        from hetmm.cli import multiply_mpi
    except ImportError as error:
        raise ValueError(error) from error
    multiply_mpi.run(arguments)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make `kill` and a hang-up raise SystemExit, so that the unfinished result is removed."""
    with ExitStack() as stack:
        for each in _ENDING_SIGNALS:
            if signal.getsignal(each) != signal.SIG_IGN:  # as it is under nohup
                previous = signal.signal(each, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, each, previous)
        yield
