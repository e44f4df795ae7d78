"""`multiply --mpi`: each rank reads its rows of A and B, and writes its rows of C."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import hetmm
from hetmm import units
from hetmm.cli import files
from hetmm.cli.factors import Factors
from hetmm.cli.files.location import Allocate
from hetmm.cli.sums import Extent, Sums, extent, in_fitting_type
from hetmm.mpi import interrupts, pipeline, row_range
from hetmm.mpi.agreement import gathered, together
from hetmm.mpi.grid import Grid
from hetmm.runtime.progress import bar
from hetmm.tuning.flags import scheduler_options
from hetmm.tuning.output import format_engines, show


def run(arguments: argparse.Namespace) -> None:
    """An error reaches every rank, so only the first tells of it."""
    grid = Grid.column(None)
    try:
        with interrupts.holding():
            in_fitting_type(lambda dtype: _multiply(arguments, grid, dtype))
    except (ValueError, TypeError, OSError, MemoryError, hetmm.DeviceError, KeyboardInterrupt) as e:
        if grid.everyone.rank == 0:
            raise
        sys.exit(128 + signal.SIGINT if isinstance(e, KeyboardInterrupt) else 1)


def _multiply(arguments: argparse.Namespace, grid: Grid, dtype: np.dtype | None) -> None:
    comm, first = grid.everyone, grid.everyone.rank == 0
    with ExitStack() as stack:
        with together(comm):
            if files.result_format(arguments.output) != "npy":
                raise ValueError(f"--mpi writes only .npy files, not {arguments.output}")
            allocate = stack.enter_context(files.write(arguments.output)) if first else None
        summary, report = _fill(arguments, grid, allocate, dtype)
        with together(comm):
            stack.close()

    engines = gathered(comm, lambda: format_engines(report))
    if first:
        show(summary, *(f"rank {rank} ran on {names}" for rank, names in enumerate(engines)))


def _fill(
    arguments: argparse.Namespace, grid: Grid, allocate: Allocate | None, settled: np.dtype | None
) -> tuple[str, hetmm.Report]:
    """Only the first rank allocates. Every map ends with this call."""
    comm, unfinished, progress, c_rows = grid.everyone, None, None, None

    def measure(data: Any) -> Extent:
        """Of an operand, or of C from `c_rows`. Every rank gets the same, and so decides alike."""
        mine = slice(None) if data is c_rows else row_range(data.shape[0])
        parts = gathered(comm, lambda: interrupts.allowing(lambda: extent(data[mine, :])))
        return Extent(max(x.largest for x in parts), all(x.finite for x in parts))

    with ExitStack() as stack:
        with together(comm):
            factors = Factors(arguments, stack)
            a, b, shape = factors.a, factors.b, factors.shape
            if a.ndim != 2 or b.ndim != 2:
                raise ValueError(f"--mpi multiplies matrices, not shapes {a.shape} and {b.shape}")
            scheduler = stack.enter_context(hetmm.Scheduler(**scheduler_options(arguments)))
        sums = Sums(factors, measure)
        with warnings.catch_warnings():
            if comm.rank:
                warnings.simplefilter("ignore")
            dtype = sums.first_type() if settled is None else settled
        with together(comm):
            if allocate:
                unfinished = allocate(shape, dtype).filename
                if arguments.progress:
                    progress = stack.enter_context(bar("Multiplying"))
        path = Path(comm.bcast(unfinished))

        rows, inner = row_range(a.shape[0]), row_range(b.shape[0])
        with together(comm):
            a_rows, b_rows = interrupts.allowing(lambda: (a[rows, :], b[inner, :]))
            if dtype != factors.promoted:
                a_rows = a_rows.astype(dtype)
        c_rows = pipeline.multiply(a_rows, b_rows, grid, scheduler, progress)
        if settled is None:
            sums.check(c_rows)
        with together(comm):
            if c_rows.size:
                _write(path, c_rows, rows_to_end=a.shape[0] - rows.start)
        report = scheduler.report

    seconds = units.seconds(report.seconds)
    rate = units.format_teraflops(factors.flops, report.seconds)
    return f"{arguments.output}: {dtype} {shape} in {seconds}, {rate} TFLOP/s", report


def _write(path: Path, rows: np.ndarray, rows_to_end: int) -> None:
    """Not through a map: two nodes that dirty one page of a network file overwrite each other."""
    if not path.exists():
        raise ValueError(f"every rank must see the same folder at {path.parents[1]}")
    with path.open("r+b") as file:
        file.seek(-rows_to_end * rows[0].nbytes, os.SEEK_END)
        file.write(rows.data)
        file.flush()
        os.fsync(file.fileno())
