"""The ten best scores among 200000 float32 embeddings of 768 numbers, for each of 2048 queries."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    count, queries, width = scaled(scale, 200_000, 2048, 768)
    return gaussian((count, width), "float32"), gaussian((queries, width), "float32", seed=1)


def compute(embeddings: np.ndarray, queries: np.ndarray) -> np.ndarray:
    scores = queries @ embeddings.T
    best = np.argpartition(scores, -10, axis=1)[:, -10:]
    return np.sort(np.take_along_axis(scores, best, axis=1))


if __name__ == "__main__":
    main(inputs, compute)
