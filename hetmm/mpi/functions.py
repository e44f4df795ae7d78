"""The public functions."""

from __future__ import annotations

import math
import numbers
from fractions import Fraction
from typing import Any

import numpy as np
from mpi4py import MPI

from hetmm.mpi import interrupts, pipeline
from hetmm.mpi.agreement import gathered
from hetmm.mpi.grid import Grid, communicator
from hetmm.runtime.options import whole_number
from hetmm.scheduler import Scheduler


def matmul(
    a_rows: Any, b_rows: Any, comm: MPI.Intracomm | None = None, scheduler: Scheduler | None = None
) -> np.ndarray:
    """This rank's rows of A @ B, given its rows of A and of B.

    The ranks' rows, stacked in rank order, make up each matrix. A and B may be split in any way,
    and not alike; a rank with no rows passes an array of shape `(0, columns)`.

        mine = hetmm.mpi.row_range(n)
        c_rows = hetmm.mpi.matmul(a[mine], b[mine])

    Args:
        comm: By default, `MPI.COMM_WORLD`.
        scheduler: By default, `hetmm.default_scheduler()`. Where ranks share a node, it is confined
            from now on to this rank's part of it. Its `report` covers the whole call.
    """
    return pipeline.multiply(a_rows, b_rows, Grid.column(comm), scheduler)


def summa(
    a_block: Any, b_block: Any, grid: MPI.Cartcomm, scheduler: Scheduler | None = None
) -> np.ndarray:
    """This rank's block of A @ B, given its blocks of A and of B on a 2-D process grid.

    The rank at coordinates (i, j) holds block (i, j) of each matrix. Blocks may have any sizes that
    line up in rows and columns, and A's columns need not be cut where B's rows are.

        grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2))
        c_block = hetmm.mpi.summa(a_block, b_block, grid)
    """
    with interrupts.holding(), Grid.cartesian(grid) as ranks:
        return pipeline.multiply(a_block, b_block, ranks, scheduler)


def row_range(rows: int, comm: MPI.Intracomm | None = None, weight: float = 1.0) -> slice:
    """This rank's part of `rows` rows, which are shared out in rank order and by `weight`.

    A rank that is twice as fast as the others should give twice their weight.
    """
    comm = communicator(comm)
    claims = gathered(comm, lambda: (whole_number(rows, "rows"), _weight(weight)))
    counts, weights = zip(*claims, strict=True)
    if len(set(counts)) > 1:
        raise ValueError(f"every rank must give the same rows, not {min(counts)} and {max(counts)}")
    if not any(weights):
        raise ValueError("at least one rank must have a weight above 0")
    start, stop = (
        math.ceil(counts[0] * sum(weights[:rank]) / sum(weights))
        for rank in (comm.rank, comm.rank + 1)
    )
    return slice(start, stop)


def _weight(value: Any) -> Fraction:
    """Exact, so that the last rank's rows end where the matrix does."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"weight must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {value}")
    return Fraction(float(value))
