"""The host's engine: `numpy.matmul` on blocks, in place where the arrays allow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable

import numpy as np

from hetmm.engines.blas import integers
from hetmm.engines.blas.winograd import Winograd
from hetmm.engines.protocol import MULTIPLY, PACK, UNPACK, Meter, Work
from hetmm.host import cblas, processor, spinning
from hetmm.host.copier import Copier
from hetmm.host.threads import Workers, sleep, uninterrupted
from hetmm.operands.sources import Source, suits_blas
from hetmm.planning.shapes import Tile

_IDLE_SECONDS = 5e-4


def run(work: Work, empty: Callable[..., np.ndarray] = np.empty) -> None:
    """As `Engine.run`. BLAS needs no starting, and any number of callers may run it at once.

    `empty` gives the scratch memory of Winograd's recursion.
    """
    with contextlib.ExitStack() as stack:
        recursion = None
        for task in work.tasks():
            if task is None:
                sleep(_IDLE_SECONDS)
                continue
            blocking = work.lane.blockings[task.tiles[0].part]
            if blocking.levels and not recursion:
                workers = uninterrupted(Workers, processor.blas_threads(), "hetmm-sum")
                stack.callback(workers.close)
                stack.callback(spinning.allow)
                spinning.stop()  # or BLAS's idle threads would take the cores from the sums
                recursion = _recursion(work, task.tiles[0].part, workers, empty)
            for tile in task.tiles:
                _compute(work, tile, task.steps(blocking.depth), recursion)
                work.committed(tile, tile.lines)


def _recursion(
    work: Work, part: int, workers: Workers, empty: Callable[..., np.ndarray]
) -> Winograd:
    product, blocking = work.products[part], work.lane.blockings[part]

    def done(a: np.ndarray, b: np.ndarray) -> None:
        work.check()
        work.meter.multiplied(a.size * b.shape[1] * product.problem.flops_per_term)

    return Winograd(blocking, product.sink.dtype, done, workers, empty)


def _compute(work: Work, tile: Tile, steps: Iterable[range], recursion: Winograd | None) -> None:
    sink = work.products[tile.part].sink
    total = sink.window(tile)
    if total is not None and suits_blas(total, sink.dtype):
        work.write(_sum, work, tile, steps, total, 0, recursion)
        if not tile.symmetric:
            return
    else:
        total = np.empty(tile.shape, sink.dtype)
        _sum(work, tile, steps, total, total.nbytes, recursion)
    start = time.perf_counter()
    work.write(sink.write, tile, total, Copier())
    work.meter.spent(UNPACK, start)


def _sum(
    work: Work,
    tile: Tile,
    steps: Iterable[range],
    total: np.ndarray,
    scratch_bytes: int,
    recursion: Winograd | None,
) -> None:
    scratch_bytes += recursion.scratch.nbytes if recursion else 0
    product, meter, term = work.products[tile.part], work.meter, total
    diagonal = tile.symmetric and tile.rows == tile.columns
    problem = product.problem
    plain = len(total) == 1 and problem.floating and not (diagonal or recursion)
    whole = problem.real_dtype and not problem.floating
    dtype = None if whole else total.dtype
    accumulates = plain and cblas.available()
    for index, step in enumerate(steps):
        work.check()
        if index == 1 and not accumulates:
            term = np.empty_like(total)
            scratch_bytes += term.nbytes
        left, left_bytes = _block(meter, product.left, tile.items, tile.rows, step, dtype)
        # Given one array twice, NumPy computes a triangle and mirrors it.
        right, right_bytes = (
            (left, 0)
            if diagonal
            else _block(meter, product.right, tile.items, tile.columns, step, dtype)
        )
        meter.peak_bytes = max(meter.peak_bytes, scratch_bytes + left_bytes + right_bytes)
        start = time.perf_counter()
        with np.errstate(all="ignore"):  # as silent as a device
            if recursion:
                recursion.multiply(left[0], right[0].T, term[0])
            elif whole:
                integers.multiply(left, right.swapaxes(1, 2), term)
            elif index and accumulates:
                cblas.add_product(left[0], right[0].T, total[0])
            else:
                np.matmul(left, right.swapaxes(1, 2), out=term)
            if term is not total:
                total += term
        del left, right
        meter.spent(MULTIPLY, start)
        if not recursion:
            terms = Tile(tile.items, tile.rows, tile.columns, step, diagonal).terms
            meter.multiplied(terms * problem.flops_per_term)


def _block(
    meter: Meter, source: Source, items: range, rows: range, step: range, dtype: np.dtype | None
) -> tuple[np.ndarray, int]:
    """A block that BLAS can take, or with no `dtype` any; and the scratch memory that it holds."""
    block = source.view(items, rows, step)
    if block is not None and (dtype is None or suits_blas(block, dtype)):
        meter.bytes_packed += block.nbytes if dtype is None else 0  # integers become floats
        return block, 0
    start = time.perf_counter()
    block = source.read(items, rows, step)
    if dtype is not None and not suits_blas(block, dtype):
        block = _dense(block, dtype)
    meter.spent(PACK, start)
    meter.bytes_packed += block.nbytes
    return block, block.nbytes


def _dense(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy, matrix after matrix, each by rows or by columns as it is quicker to read."""
    if 0 < abs(block.strides[1]) < abs(block.strides[2]):
        return block.swapaxes(1, 2).astype(dtype, order="C").swapaxes(1, 2)
    return block.astype(dtype, order="C")
