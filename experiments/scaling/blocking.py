"""The algorithm to beat: gather one rank's worth of B's columns, multiply, and go round again."""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

import hetmm
from hetmm.planning.shapes import as_slice, divide


def matmul(
    a_rows: np.ndarray, b_rows: np.ndarray, comm: MPI.Intracomm, scheduler: hetmm.Scheduler
) -> np.ndarray:
    """A stays on the device and the buffers are reused, so only the blocking tells against it."""
    heights, (_, n) = np.array(comm.allgather(len(b_rows))), b_rows.shape
    strips = list(divide(range(n), comm.size))
    outgoing = np.empty(len(b_rows) * len(strips[0]), b_rows.dtype)
    incoming = np.empty(heights.sum() * len(strips[0]), b_rows.dtype)
    c_rows = np.empty((len(a_rows), n), b_rows.dtype)
    with scheduler.keep(a_rows) as kept:
        for strip in strips:
            part = outgoing[: len(b_rows) * len(strip)].reshape(-1, len(strip))
            whole = incoming[: heights.sum() * len(strip)].reshape(-1, len(strip))
            part[...] = b_rows[:, as_slice(strip)]
            comm.Allgatherv(part, (whole, heights * len(strip)))
            scheduler.gemm(kept, whole, c_rows[:, as_slice(strip)])
    return c_rows
