"""`multiply --mpi`: each rank reads its rows of A and B, and writes its rows of C."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import hetmm
from hetmm import units
from hetmm.cli import npy
from hetmm.mpi import pipeline, row_range
from hetmm.mpi.agreement import together
from hetmm.mpi.grid import Grid
from hetmm.operands.arguments import check_shapes, result_dtype
from hetmm.runtime.progress import bar
from hetmm.tuning.flags import scheduler_options
from hetmm.tuning.output import format_engines, show


def run(arguments: argparse.Namespace) -> None:
    """An error reaches every rank, so only the first tells of it."""
    grid = Grid.column(None)
    try:
        _multiply(arguments, grid)
    except (ValueError, TypeError, OSError, MemoryError, hetmm.DeviceError, KeyboardInterrupt) as e:
        if grid.everyone.rank == 0:
            raise
        sys.exit(128 + signal.SIGINT if isinstance(e, KeyboardInterrupt) else 1)


def _multiply(arguments: argparse.Namespace, grid: Grid) -> None:
    comm, first = grid.everyone, grid.everyone.rank == 0
    with ExitStack() as stack:
        with together(comm):
            a, b = _matrix(arguments.a), _matrix(arguments.b)
            shape = check_shapes(a.shape, b.shape, out=None).result
            dtype = result_dtype(a.dtype, b.dtype, out=None)
            scheduler = stack.enter_context(hetmm.Scheduler(**scheduler_options(arguments)))
            c = stack.enter_context(npy.create(arguments.output, shape, dtype)) if first else None
            progress = None
            if first and arguments.progress:
                progress = stack.enter_context(bar("Multiplying"))
        unfinished = comm.bcast(getattr(c, "filename", None))

        rows = row_range(len(a))
        c_rows = pipeline.multiply(a[rows], b[row_range(len(b))], grid, scheduler, progress)
        with together(comm):
            if c_rows.size:
                _write(Path(unfinished), c_rows, rows_to_end=len(a) - rows.start)
        report = scheduler.report
        with together(comm):
            stack.close()

    engines = comm.allgather(format_engines(report))
    if first:
        rate = units.format_teraflops(2 * a.size * b.shape[1], report.seconds)
        seconds = units.seconds(report.seconds)
        show(f"{arguments.output}: {dtype} {shape} in {seconds}, {rate} TFLOP/s")
        show(*(f"rank {rank} ran on {names}" for rank, names in enumerate(engines)))


def _matrix(path: Path) -> np.ndarray:
    array = npy.read(path)
    if array.ndim != 2:
        raise ValueError(f"--mpi multiplies matrices, but {path} has shape {array.shape}")
    return array


def _write(path: Path, rows: np.ndarray, rows_to_end: int) -> None:
    """Not through a map: two nodes that dirty one page of a network file overwrite each other."""
    if not path.exists():
        raise ValueError(f"every rank must see the same folder at {path.parent}")
    with path.open("r+b") as file:
        file.seek(-rows_to_end * rows[0].nbytes, os.SEEK_END)
        file.write(rows.data)
        file.flush()
        os.fsync(file.fileno())
