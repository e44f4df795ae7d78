"""Building the leaves' kernels, and trying each on its device before it is trusted."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from hetmm.engines.matrices import RUN, Merging, Reduction
from hetmm.engines.opencl.commands import faults
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.leaves import GROUP_SIZES, Leaves, Notes, View
from hetmm.errors import EngineFault

_ORDER, _HEIGHT, _WIDTH = 37, 263, 3  # more than a square, and more than a work-group
_SMALL = 5
_TOLERANCE = 200
"""In eps, on entries of about 1."""


def checked(queue: cl.CommandQueue, dtype: np.dtype) -> Leaves:
    """In the largest work-groups that pass. Raises `EngineFault` if none does."""

    def attempt(group_size: int) -> Leaves:
        with faults(), trials.compiling(queue.device):
            self_check(queue, leaves := Leaves(queue.context, dtype, group_size))
        return leaves

    try:
        return attempt(GROUP_SIZES[0])
    except EngineFault:
        return attempt(GROUP_SIZES[1])


def self_check(queue: cl.CommandQueue, leaves: Leaves) -> None:
    """Every kernel runs, so a driver that compiles at the first launch does so now."""

    def buffer(array: np.ndarray) -> cl.Buffer:
        return cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def new(rows: int, columns: int) -> View:
        return View(buffer(np.zeros((rows, columns), leaves.dtype)), 0, columns, 1, rows, columns)

    def entered(array: np.ndarray) -> View:
        view, dense = new(*array.shape), buffer(array.astype(leaves.dtype, "C"))
        trials.run(queue, [leaves.move(view, True, dense, (True, False, 0), notes)])
        return view

    def left(view: View) -> np.ndarray:
        dense = buffer(array := np.empty((view.rows, view.columns), leaves.dtype))
        trials.run(queue, [leaves.move(view, False, dense, (True, False, 0), notes)])
        cl.enqueue_copy(queue, array, dense)
        return array

    def require(name: str, error: np.ndarray) -> None:
        if not abs(error).max() <= _TOLERANCE * np.finfo(leaves.dtype).eps:
            raise EngineFault(f"its kernels for {name} failed their self-check")

    notes = Notes(*(buffer(np.zeros(x, np.uint8)) for x in Notes.sizes_bytes(_HEIGHT)))
    noise = np.random.default_rng(0).uniform(-1, 1, (2, _HEIGHT, _ORDER))
    tall = noise[0] + 1j * noise[1] if leaves.dtype.kind == "c" else noise[0]

    square = tall.conj().T @ tall / _HEIGHT
    u, inverse, rest = entered(np.triu(square)), new(_ORDER, _ORDER), new(_ORDER, _ORDER)
    trials.run(
        queue, [leaves.cholesky(u), *(leaves.assign(x, None, shift=1) for x in (inverse, rest))]
    )
    trials.run(queue, [leaves.substitute(u, inverse, False, False)])
    trials.run(queue, [leaves.subtract(rest, u, inverse)])
    factor = left(u)
    require("Cholesky", factor.conj().T @ factor - square)
    require("triangles", left(rest))

    norms, twice = np.empty(_ORDER, factor.real.dtype), entered(factor)
    trials.run(queue, [leaves.column_norms(u, rest.buffer), leaves.gather(twice, u.buffer, 1)])
    cl.enqueue_copy(queue, norms, rest.buffer)
    require("norms", norms - (abs(factor.real) + abs(factor.imag)).sum(axis=0))
    require("sums", left(twice) - 2 * factor)

    small, work = square[:_SMALL, :_SMALL], new(Reduction.ROWS, _SMALL + 2 * RUN)
    trials.run(queue, leaves.reduce(entered(small), work, 1))
    diagonal, beside = left(work)[Reduction.DIAGONAL :][:2, :_SMALL].real
    tridiagonal = np.diag(diagonal) + np.diag(beside[:-1], 1) + np.diag(beside[:-1], -1)
    require("reflectors", np.trace(tridiagonal @ tridiagonal) - np.trace(small @ small))

    cells, u = np.zeros((Merging.PLACES + 2, _SMALL)), new(_SMALL, _SMALL)
    cells[:], cells[1] = np.arange(_SMALL), _SMALL**-0.5
    table = entered(cells)
    trials.run(
        queue, [*leaves.find_roots(table, _SMALL, 2), leaves.make_vectors(table, _SMALL, u, 0)]
    )
    values, vectors = left(table)[Merging.ORIGINS :][:2].sum(axis=0), left(u)
    require("eigenvectors", vectors * values @ vectors.T - np.diag(cells[0]) - 1 / _SMALL)

    tall, together = tall[:, :_WIDTH], leaves.groups_together
    for groups in sorted({0, min(together, 2)}):  # each form of the leaves
        leaves.groups_together = groups
        a, permuted = entered(tall), entered(tall)
        swaps = (leaves.interchange(x, range(_WIDTH), False, notes) for x in (a, permuted))
        trials.run(queue, [*leaves.lu(a, 0, notes), *swaps])
        factor = left(a)
        lower = np.tril(factor, -1) + np.eye(*factor.shape)
        require("LU", lower @ np.triu(factor[:_WIDTH]) - left(permuted))
        r, triangle = new(_WIDTH, _WIDTH), new(_WIDTH, _WIDTH)
        trials.run(queue, leaves.qr(entered(tall / _HEIGHT**0.5), r, triangle, _ORDER, notes))
        require("QR", left(r).conj().T @ left(r) - square[:_WIDTH, :_WIDTH])
    leaves.groups_together = together
