"""Requests of different lengths through the same dense layers, by hetmm.Batch and by NumPy.

python examples/shared_weights.py [REQUESTS [WIDTH]]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import numpy as np

import hetmm

_LAYERS = 3

Arrays = list[np.ndarray]


def with_hetmm(inputs: Arrays, weights: np.ndarray) -> Arrays:
    """The weights go to the device once, and requests of one length share a launch."""
    batch = hetmm.Batch()
    outputs = [batch.add(x, weights) for x in inputs]
    batch.execute()
    return outputs


def with_numpy(inputs: Arrays, weights: np.ndarray) -> Arrays:
    return [x @ weights for x in inputs]


def infer_timed(
    requests: Arrays, layers: np.ndarray, dense: Callable[[Arrays, np.ndarray], Arrays]
) -> tuple[Arrays, float]:
    dense(requests, layers[0])  # warm
    start = time.perf_counter()
    for weights in layers:
        requests = [np.maximum(x, 0, out=x) for x in dense(requests, weights)]
    return requests, time.perf_counter() - start


def main(count: int = 256, width: int = 2048) -> None:
    random = np.random.default_rng(0)
    layers = random.standard_normal((_LAYERS, width, width), np.float32) / np.float32(width**0.5)
    lengths = random.choice([16, 32, 64], count)
    requests = [random.standard_normal((length, width), np.float32) for length in lengths]

    hetmm.default_scheduler().warm()
    ours, our_seconds = infer_timed(requests, layers, with_hetmm)
    engines = ", ".join(engine.name for engine in hetmm.default_scheduler().report.engines)
    theirs, their_seconds = infer_timed(requests, layers, with_numpy)

    np.testing.assert_allclose(np.vstack(ours), np.vstack(theirs), atol=1e-4)
    print(f"{count} requests through {_LAYERS} layers of {width} × {width}")
    print(f"hetmm {our_seconds:.3f} s on {engines}; NumPy {their_seconds:.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
