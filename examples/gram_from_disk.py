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


def write_table(path: Path, rows: int, columns: int) -> None:
    """Noisy readings whose columns all follow one common signal."""
    table = np.lib.format.open_memmap(path, "w+", np.float32, (rows, columns))
    random = np.random.default_rng(0)
    for band in np.array_split(table, max(1, rows // 4096)):
        random.standard_normal(dtype=np.float32, out=band)
        band += random.standard_normal((len(band), 1), np.float32)
    table.flush()


def gram_timed(table: np.ndarray, matmul: Callable[..., np.ndarray]) -> tuple[np.ndarray, float]:
    matmul(table.T, table)  # brings the file into the page cache, for each library alike
    start = time.perf_counter()
    gram = matmul(table.T, table)
    return gram, time.perf_counter() - start


def main(rows: int = 100_000, columns: int = 2048) -> None:
    with tempfile.TemporaryDirectory() as folder, hetmm.Scheduler() as scheduler:
        path = Path(folder, "table.npy")
        write_table(path, rows, columns)
        table = np.load(path, mmap_mode="r")
        scheduler.warm()
        ours, our_seconds = gram_timed(table, scheduler.matmul)
        engines = ", ".join(engine.name for engine in scheduler.report.engines)
        theirs, their_seconds = gram_timed(table, np.matmul)
        mean = table.mean(axis=0, dtype=np.float64)

    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    covariance = (ours - rows * np.outer(mean, mean)) / (rows - 1)
    print(f"{rows} × {columns} table; its covariance matrix begins {covariance[0, :3].round(2)}")
    print(f"hetmm {our_seconds:.3f} s on {engines}; NumPy {their_seconds:.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
