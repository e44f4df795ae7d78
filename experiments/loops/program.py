"""A loop as its user writes it, with no word of hetmm.

    python program.py KIND N DTYPE ROUNDS SECONDS

With 0 rounds it runs for so many seconds. It prints, as JSON, the rounds, the time of the second
half of them, and a sample of the last result.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable

import numpy as np

Step = Callable[[int], np.ndarray]


def step_of(kind: str, n: int, dtype: str, matmul: Callable[..., np.ndarray] = np.matmul) -> Step:
    """The body of the loop, as a function of the round's number."""
    random = np.random.default_rng(0)
    a = (random.standard_normal((n, n)) / n**0.5).astype(dtype)
    b, small = a.T.copy(), np.ones((2, 256, 256), dtype)
    system = (random.standard_normal((300, 300)) + 50 * np.eye(300)).astype(dtype)
    sizes = random.integers(n // 2, n, 4002).tolist()

    def with_lapack(_: int) -> np.ndarray:
        c = matmul(a, b)
        np.linalg.solve(system, system[:, :20])
        return c

    def after_blas(_: int) -> np.ndarray:
        np.matmul(*small)
        return matmul(a, b)

    def new_shapes(i: int, k: int | None = None) -> np.ndarray:
        return matmul(a[: sizes[i % 4000], :k], b[:k, : sizes[i % 4000 + 1]])

    steps: dict[str, Step] = {
        "products": lambda _: matmul(a, b),
        "network": lambda _: matmul(np.tanh(matmul(a, b)), a),
        "with_lapack": with_lapack,
        "with_vectors": lambda _: matmul(a, b) @ a[0],
        "after_blas": after_blas,
        "new_shapes": new_shapes,
        "all_new_shapes": lambda i: new_shapes(i, sizes[i % 4000 + 2]),
        "gram": lambda _: matmul(a.T, a),
        "thin": lambda _: matmul(a, b[:, :32]),
    }
    return steps[kind]


def sample(c: np.ndarray) -> list[float]:
    return c.ravel()[:: c.size // 16].tolist()


def main(kind: str, n: int, dtype: str, rounds: int, seconds: float) -> None:
    step = step_of(kind, n, dtype)
    for _ in range(3):
        step(0)
    ends = [time.perf_counter()]
    while len(ends) <= rounds if rounds else ends[-1] < ends[0] + seconds:
        step(len(ends))
        ends.append(time.perf_counter())
    late = ends[-1] - ends[len(ends) // 2]
    print(json.dumps({"rounds": len(ends) - 1, "late_seconds": late, "sample": sample(step(0))}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
