"""The estimate of a matrix's condition by which SciPy's `solve` and `inv` warn."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hetmm.engines.matrices import Matrix
from hetmm.host import blocks

_MOST_STEPS = 4  # as in LAPACK


def inverse_norm(solve: Callable[[Matrix, bool], None], probes: Matrix) -> float:
    """‖A⁻¹‖₁ by Hager's method, with Higham's extra vector. It is nearly always exact.

    `solve(b, adjoint)` makes b into A⁻¹·b or A⁻ᴴ·b. `probes` has room for two columns.
    """

    def solved(vectors: np.ndarray, adjoint: bool = False) -> np.ndarray:
        probes.place.write(b := probes.part(0, 0, -1, vectors.shape[1]), vectors)
        solve(b, adjoint)
        return probes.place.read(b)

    n, column = probes.rows, None
    zigzag = np.linspace(1, 2, n) * (-1) ** np.arange(n) / (1.5 * n)
    y = solved(np.column_stack([np.full(n, 1 / n), zigzag]))
    with np.errstate(all="ignore"):
        best, least = abs(y).sum(axis=0)
        for _ in range(_MOST_STEPS):
            slopes = abs(solved(np.where(y, y / abs(y), 1)[:, :1], adjoint=True))[:, 0]
            if column is not None and slopes[column] == slopes.max():
                break
            column = int(slopes.argmax())
            y = solved(np.eye(n, 1, -column))
            if not (found := abs(y).sum()) > best:
                break
            best = found
    return float(max(best, least))


def norm(a: np.ndarray, lower: bool | None) -> float:
    """‖a‖∞. Unless `lower` is None, `a` is Hermitian and only that triangle of it is read."""
    lines = a.T if lower or (lower is None and not blocks.by_rows(a)) else a

    def of_band(rows: slice) -> np.ndarray:
        sums, first = np.zeros(len(a)), 0 if lower is None else rows.start
        sizes = abs(lines[rows, first:].astype(np.result_type(a, "float32"), copy=False))
        if lower is not None:
            sizes[:, : len(sizes)] = np.triu(sizes[:, : len(sizes)], 1)
        if lower is not None or lines is a:
            sums[rows] = sizes.sum(axis=1)
        if lower is not None or lines is not a:
            sums[first:] += sizes.sum(axis=0)
        return sums

    totals = blocks.sum_of_bands(of_band, a)
    return float((totals if lower is None else totals + abs(a.diagonal().real)).max())
