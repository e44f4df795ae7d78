"""The covariance matrix of a table that lives in a file, by hetmm and by NumPy.

python examples/gram_from_disk.py [ROWS [COLUMNS]]
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hetmm


class Centred:
    """A table less its column means, subtracted from each block as it is read.

    Subtracting rows·mean·meanᵀ from XᵀX instead would cancel every digit that float32 has.
    """

    def __init__(self, table: np.ndarray, mean: np.ndarray) -> None:
        self.shape, self.dtype = table.shape, table.dtype
        self._table, self._mean = table, np.broadcast_to(mean, table.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return (self._table[index] - self._mean[index]).astype(self.dtype)


def covariance(table: np.ndarray, scheduler: hetmm.Scheduler) -> np.ndarray:
    """`keep` gives the table a `.T`. So the product is known to be symmetric, and half is done."""
    with scheduler.keep(Centred(table, table.mean(axis=0, dtype=np.float64))) as centred:
        return scheduler.matmul(centred.T, centred) / (len(table) - 1)


def write_table(path: Path, rows: int, columns: int) -> None:
    """Noisy readings near 3000, whose columns all follow one common signal."""
    table = np.lib.format.open_memmap(path, "w+", np.float32, (rows, columns))
    random = np.random.default_rng(0)
    for band in np.array_split(table, max(1, rows // 4096)):
        random.standard_normal(dtype=np.float32, out=band)
        band += 3000 + random.standard_normal((len(band), 1), np.float32)
    table.flush()


def timed(compute: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    compute()  # brings the file into the page cache, for each library alike
    start = time.perf_counter()
    return compute(), time.perf_counter() - start


def numpy_covariance(table: np.ndarray) -> np.ndarray:
    """NumPy needs the whole centred table in memory."""
    centred = table - table.mean(axis=0, dtype=np.float64).astype(table.dtype)
    return centred.T @ centred / (len(table) - 1)


def main(rows: int = 100_000, columns: int = 2048) -> None:
    with tempfile.TemporaryDirectory() as folder, hetmm.Scheduler() as scheduler:
        path = Path(folder, "table.npy")
        write_table(path, rows, columns)
        table = np.load(path, mmap_mode="r")
        scheduler.warm()
        ours, our_seconds = timed(lambda: covariance(table, scheduler))
        engines = ", ".join(engine.name for engine in scheduler.report.engines)
        theirs, their_seconds = timed(lambda: numpy_covariance(table))

    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    print(f"{rows} × {columns} table; its covariance matrix begins {ours[0, :3].round(2)}")
    print(f"hetmm {our_seconds:.3f} s on {engines}; NumPy {their_seconds:.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
