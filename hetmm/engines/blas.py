"""The host's engine: `numpy.matmul` on blocks, in place where the arrays allow."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import numpy as np

from hetmm.engines.meter import MULTIPLY, PACK
from hetmm.engines.protocol import Feed
from hetmm.host.hands import Hands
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
        hands = Hands()
        while task := feed.take():
            for tile in task.tiles:
                steps, window = task.steps(feed.blocking.depth), feed.window(tile)
                if window is not None and suits_blas(window, feed.product.dtype):
                    with feed.filling(tile, hands):
                        _sum(feed, tile, steps, window, scratch_bytes=0)
                else:
                    total = np.empty(tile.shape, feed.product.dtype)
                    _sum(feed, tile, steps, total, scratch_bytes=total.nbytes)
                    feed.commit(tile, 0, total, hands)
                    del total

    def tidy(self) -> None:
        pass

    def close(self) -> None:
        pass


def _sum(
    feed: Feed, tile: Tile, steps: Iterable[range], total: np.ndarray, scratch_bytes: int
) -> None:
    product, meter, term = feed.product, feed.meter, total
    diagonal = product.problem.symmetric and tile.rows == tile.columns
    for index, step in enumerate(steps):
        feed.check()
        if index == 1:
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
            np.matmul(left, right.swapaxes(1, 2), out=term)
            if index:
                total += term
        del left, right
        meter.spent(MULTIPLY, start)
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
        block = block.astype(dtype, order="K" if all(block.strides[1:]) else "C")
    feed.meter.spent(PACK, start)
    return block, block.nbytes
