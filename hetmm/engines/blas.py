"""The host's engine: `numpy.matmul` on blocks, in place where the arrays allow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable

import numpy as np

from hetmm.engines.blas_winograd import Winograd
from hetmm.engines.meter import MULTIPLY, PACK
from hetmm.engines.protocol import Feed
from hetmm.host import cblas, processor
from hetmm.host.hands import Hands
from hetmm.host.threads import Team
from hetmm.operands.product import Source
from hetmm.operands.stacks import suits_blas
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Tile

KERNEL = "blas"


class BlasEngine:
    """It has no state, so any number of callers may run it at once."""

    name = BLAS
    kind = "blas"

    def warm(self, dtype: np.dtype, kernel: str, warn: Callable[[str], None]) -> str:
        return KERNEL

    def run(self, feed: Feed) -> None:
        with contextlib.closing(Team(processor.blas_threads(), "hetmm-sum")) as team:
            self._run(feed, _recursion(feed, team) if feed.blocking.levels else None)

    def _run(self, feed: Feed, recursion: Winograd | None) -> None:
        hands = Hands()
        while task := feed.take():
            for tile in task.tiles:
                steps, window = task.steps(feed.blocking.depth), feed.window(tile)
                if window is not None and suits_blas(window, feed.product.dtype):
                    with feed.filling(tile, hands):
                        _sum(feed, tile, steps, window, 0, recursion)
                else:
                    total = np.empty(tile.shape, feed.product.dtype)
                    _sum(feed, tile, steps, total, total.nbytes, recursion)
                    feed.commit(tile, 0, total, hands)
                    del total

    def tidy(self) -> None:
        pass

    def close(self) -> None:
        pass


def _recursion(feed: Feed, team: Team) -> Winograd:
    def done(a: np.ndarray, b: np.ndarray) -> None:
        feed.check()
        feed.meter.multiplied(a.size * b.shape[1] * feed.product.problem.flops_per_term)

    blocking = feed.blocking
    shape = blocking.shape.rows, blocking.shape.columns, blocking.depth
    return Winograd(shape, feed.product.dtype, blocking.levels, done, team)


def _sum(
    feed: Feed,
    tile: Tile,
    steps: Iterable[range],
    total: np.ndarray,
    scratch_bytes: int,
    recursion: Winograd | None,
) -> None:
    scratch_bytes += recursion.scratch.nbytes if recursion else 0
    product, meter, term = feed.product, feed.meter, total
    diagonal = product.problem.symmetric and tile.rows == tile.columns
    plain = len(total) == 1 and product.problem.real_dtype and not (diagonal or recursion)
    accumulates = plain and cblas.available()
    for index, step in enumerate(steps):
        feed.check()
        if index == 1 and not accumulates:
            term = np.empty_like(total)
            scratch_bytes += term.nbytes
        left, left_bytes = _block(feed, product.left, tile.items, tile.rows, step)
        # Given one array twice, NumPy computes a triangle and mirrors it.
        right, right_bytes = (
            (left, 0) if diagonal else _block(feed, product.right, tile.items, tile.columns, step)
        )
        meter.held(scratch_bytes + left_bytes + right_bytes)
        start = time.perf_counter()
        with np.errstate(all="ignore"):  # as silent as a device
            if recursion:
                recursion.multiply(left[0], right[0].T, term[0])
            elif index and accumulates:
                cblas.add_product(left[0], right[0].T, total[0])
            else:
                np.matmul(left, right.swapaxes(1, 2), out=term)
            if term is not total:
                total += term
        del left, right
        meter.spent(MULTIPLY, start)
        if not recursion:
            terms = Tile(tile.items, tile.rows, tile.columns, step).terms(diagonal)
            meter.multiplied(terms * product.problem.flops_per_term)


def _block(
    feed: Feed, source: Source, items: range, rows: range, step: range
) -> tuple[np.ndarray, int]:
    """A block that BLAS can take, and the scratch memory that it holds."""
    block, dtype = source.stack.view(items, rows, step), feed.product.dtype
    if block is not None and suits_blas(block, dtype):
        return block, 0
    start = time.perf_counter()
    block = source.stack.read(items, rows, step)
    if not suits_blas(block, dtype):
        block = _dense(block, dtype)
    feed.meter.spent(PACK, start)
    return block, block.nbytes


def _dense(block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy, matrix after matrix, each by rows or by columns as it is quicker to read."""
    if 0 < abs(block.strides[1]) < abs(block.strides[2]):
        return block.swapaxes(1, 2).astype(dtype, order="C").swapaxes(1, 2)
    return block.astype(dtype, order="C")
