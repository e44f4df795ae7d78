"""Ranks arranged in rows and columns. Sharing out rows is the grid with one column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI


@dataclass(frozen=True)
class Grid:
    everyone: MPI.Intracomm
    """Ranked row after row."""
    across: MPI.Intracomm
    """This rank's row, along which A travels."""
    down: MPI.Intracomm
    """This rank's column, along which B travels."""

    @classmethod
    def column(cls, comm: MPI.Intracomm | None) -> Grid:
        comm = communicator(comm)
        return cls(comm, MPI.COMM_SELF, comm)

    @classmethod
    @contextmanager
    def cartesian(cls, grid: Any) -> Iterator[Grid]:
        if not (isinstance(grid, MPI.Intracomm) and grid and grid.topology == MPI.CART):
            raise TypeError("grid must be a 2-D Cartcomm, as from comm.Create_cart((2, 3))")
        grid = MPI.Cartcomm(grid)
        if grid.ndim != 2:
            raise ValueError(f"grid must have 2 dimensions, not {grid.ndim}")
        across, down = grid.Sub((False, True)), grid.Sub((True, False))
        try:
            yield cls(grid, across, down)
        finally:
            across.Free()
            down.Free()


def communicator(comm: Any) -> MPI.Intracomm:
    if comm is None:
        return MPI.COMM_WORLD
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be an MPI intracommunicator, not {type(comm).__name__}")
    if not comm:
        raise ValueError("comm is null or was freed: only its members may call")
    return comm
