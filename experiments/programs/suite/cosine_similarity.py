"""The similarity of every pair among 20000 vectors of 2048 features."""

import numpy as np
from sklearn.metrics.pairwise import cosine_similarity

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian(scaled(scale, 20000, 2048)),)


def compute(vectors: np.ndarray) -> np.ndarray:
    return cosine_similarity(vectors)


if __name__ == "__main__":
    main(inputs, compute)
