"""What the programs share: made-up data, filled on all cores, and a command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt

Arrays = tuple[np.ndarray, ...]

_BAND_ENTRIES = 1 << 20
_SAMPLE_ENTRIES = 100_000


def scaled(scale: float, *lengths: int) -> tuple[int, ...]:
    return tuple(max(2, round(scale * length)) for length in lengths)


def gaussian(shape: tuple[int, ...], dtype: npt.DTypeLike = "float64", seed: int = 0) -> np.ndarray:
    array = np.empty(shape, dtype)

    def fill(rows: slice) -> None:
        random = np.random.default_rng((seed, rows.start))
        random.standard_normal(dtype=array.dtype, out=array[rows])

    _by_bands(fill, array)
    return array


def uniform(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    array = np.empty(shape)
    _by_bands(lambda rows: np.random.default_rng((seed, rows.start)).random(out=array[rows]), array)
    return array


def sample(answer: np.ndarray) -> np.ndarray:
    """All of a small answer, and always the same entries of a large one."""
    if answer.size <= _SAMPLE_ENTRIES:
        return answer.flatten()
    return answer.flat[np.random.default_rng(0).integers(answer.size, size=_SAMPLE_ENTRIES)]


def main(inputs: Callable[[float], Arrays], compute: Callable[..., np.ndarray]) -> None:
    """The arguments are [SCALE [FILE]]. A sample of the answer is saved in FILE, or printed."""
    answer = sample(compute(*inputs(float(sys.argv[1]) if sys.argv[1:] else 1)))
    if sys.argv[2:]:
        np.save(sys.argv[2], answer)
    else:
        print(answer)


def _by_bands(fill: Callable[[slice], object], array: np.ndarray) -> None:
    step = max(1, _BAND_ENTRIES // array[0].size)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, (slice(row, row + step) for row in range(0, len(array), step))))
