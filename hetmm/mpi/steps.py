"""Cuts a distributed product into steps, each of which needs one block of B.

Each cut along k costs one more pass over C, so blocks are as deep as their size allows. They are
also narrow where A stays put, since a device that keeps A pays nothing for one more block.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from hetmm.mpi.distribution import Distribution
from hetmm.planning.shapes import divide, divide_under, pieces_under

BLOCK_BYTES = 256 << 20
"""A block is larger only where a rank's block of C is, and then in proportion to that."""

_FEWEST_BLOCKS = 4  # two are held at a time, and the first one's journey is not hidden
_DEPTH_TO_WIDTH = 16  # 32768 × 2048 in float32, which is wide enough to fill a GPU


@dataclass(frozen=True)
class Step:
    """C[:, columns] += A[:, inner] @ B[inner, columns]"""

    inner: range
    columns: range
    """Counted within this rank's block."""


def cut(distribution: Distribution, grid_column: int) -> list[Step]:
    """All ranks get as many steps, with the same `inner`. Those that share an `inner` adjoin."""
    a, b = distribution.a, distribution.b
    m, n, k = max(map(len, a.rows)), max(map(len, b.columns)), b.shape[0]
    columns = range(len(b.columns[grid_column]))
    entries = BLOCK_BYTES // max(a.dtype.itemsize, b.dtype.itemsize)
    if 0 in (m, n, k):
        return []
    if len(a.columns) > 1:
        depth = min(max(entries // max(m, n), min(m, n) // 2), k // _FEWEST_BLOCKS)
        spans = (span for held in a.columns if held for span in divide_under(held, max(depth, 1)))
        return [Step(span, columns) for span in spans]
    if len(b.rows) == 1:
        return [Step(range(k), columns)]
    entries = min(max(entries, m * n // 8), math.ceil(k * n / _FEWEST_BLOCKS))
    depth = min(k, entries, max(math.isqrt(_DEPTH_TO_WIDTH * entries), entries // n))
    strips = list(divide(columns, pieces_under(n, entries // depth)))
    return [Step(span, strip) for span in divide_under(range(k), depth) for strip in strips]
