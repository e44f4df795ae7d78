"""The CPU rungs. Each overwrites the C-ordered `c` with `a @ b`, and is compiled on first use."""

from __future__ import annotations

import numba
import numpy as np

# Only this of the fast-math flags: a multiply and an add may fuse, but no sum is reordered.
_FUSED = {"contract"}


@numba.njit(fastmath=_FUSED)
def ijk(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """A dot product for each entry, which walks down a column of B.

    The column touches more cache lines than the first level holds, and each addition waits for the
    one before.
    """
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            total = c.dtype.type(0)
            for l in range(a.shape[1]):
                total += a[i, l] * b[l, j]
            c[i, j] = total


@numba.njit(fastmath=_FUSED)
def ikj(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """The additions are independent, and vectorise. But all of B is read for every row of C."""
    for i in range(c.shape[0]):
        _row(a[i], b, c[i])


@numba.njit(fastmath=_FUSED, parallel=True)
def ikj_parallel(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    for i in numba.prange(c.shape[0]):
        _row(a[i], b, c[i])


@numba.njit(fastmath=_FUSED)
def tiled(a: np.ndarray, b: np.ndarray, c: np.ndarray, block: int) -> None:
    """A smaller block fits a smaller cache, but shortens the inner loop.

    Hardware prefetches the long rows of `ikj` well, so this gains less time than it saves misses.
    """
    _band(a, b, c, block)


@numba.njit(fastmath=_FUSED, parallel=True)
def tiled_parallel(a: np.ndarray, b: np.ndarray, c: np.ndarray, block: int, bands: int) -> None:
    """The rows of C are dealt out in equal bands, one for each thread."""
    m = c.shape[0]
    for band in numba.prange(bands):
        top, bottom = band * m // bands, (band + 1) * m // bands
        _band(a[top:bottom], b, c[top:bottom], block)


@numba.njit(fastmath=_FUSED)
def _row(a_row: np.ndarray, b: np.ndarray, c_row: np.ndarray) -> None:
    """A row of C as a sum of the rows of B, so that the inner loop reads neighbours."""
    c_row[:] = 0
    for l in range(len(a_row)):
        factor = a_row[l]
        for j in range(len(c_row)):
            c_row[j] += factor * b[l, j]


@numba.njit(fastmath=_FUSED)
def _band(a: np.ndarray, b: np.ndarray, c: np.ndarray, block: int) -> None:
    """Every row uses a `block` × `block` tile of B while it is in cache, and then the next tile."""
    (m, k), n = a.shape, b.shape[1]
    c[:] = 0
    for left in range(0, n, block):
        # Unsigned, or numba would test each index for a negative one and could not vectorise.
        first, stop = np.uint64(left), np.uint64(min(left + block, n))
        for front in range(0, k, block):
            for i in range(m):
                for l in range(front, min(front + block, k)):
                    factor = a[i, l]
                    for j in range(first, stop):
                        c[i, j] += factor * b[l, j]
