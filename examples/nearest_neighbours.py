"""Each query's nearest point, with no room for all the distances, by hetmm and by NumPy.

python examples/nearest_neighbours.py [POINTS [WIDTH]]
"""

from __future__ import annotations

import sys
import time

import numpy as np

import hetmm

_BAND_ROWS = 1024


class Nearest:
    """Stands for `queries @ points.T`, and keeps only the best of each row as blocks arrive."""

    def __init__(self, queries: np.ndarray, points: np.ndarray) -> None:
        self.shape, self.dtype = (len(queries), len(points)), points.dtype
        self.index = np.zeros(len(queries), int)
        self._score = np.full(len(queries), -np.inf)
        self._half_norms = (points**2).sum(axis=1) / 2

    def __setitem__(self, where: tuple[slice, slice], products: np.ndarray) -> None:
        rows, columns = where
        scores = products - self._half_norms[columns]  # largest where the distance is least
        best = scores.max(axis=1)
        better = best > self._score[rows]
        self._score[rows][better] = best[better]
        self.index[rows][better] = columns.start + scores.argmax(axis=1)[better]


def nearest(queries: np.ndarray, points: np.ndarray, scheduler: hetmm.Scheduler) -> np.ndarray:
    return scheduler.matmul(queries, points.T, out=Nearest(queries, points)).index


def numpy_nearest(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    half_norms = (points**2).sum(axis=1) / 2
    bands = np.split(queries, range(_BAND_ROWS, len(queries), _BAND_ROWS))
    return np.concatenate([(band @ points.T - half_norms).argmax(axis=1) for band in bands])


def main(count: int = 100_000, width: int = 768) -> None:
    random = np.random.default_rng(0)
    points = random.standard_normal((count, width), np.float32)
    queries = points[::10] + random.standard_normal(points[::10].shape, np.float32) / 10

    with hetmm.Scheduler() as scheduler:
        scheduler.warm()
        start = time.perf_counter()
        ours = nearest(queries, points, scheduler)
        our_seconds = time.perf_counter() - start
        engines = ", ".join(engine.name for engine in scheduler.report.engines)
    start = time.perf_counter()
    theirs = numpy_nearest(queries, points)
    their_seconds = time.perf_counter() - start

    np.testing.assert_array_equal(ours, theirs)
    print(f"{len(queries)} queries among {count} points of {width} numbers")
    print(f"hetmm {our_seconds:.3f} s on {engines}; NumPy {their_seconds:.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
