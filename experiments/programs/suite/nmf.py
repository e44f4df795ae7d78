"""Twenty multiplicative updates of 128 non-negative factors of a 16000 × 8000 matrix."""

import numpy as np
from sklearn.decomposition import NMF

from experiments.programs.suite.common import Arrays, main, scaled, uniform


def inputs(scale: float) -> Arrays:
    return (uniform(scaled(scale, 16000, 8000)),)


def compute(x: np.ndarray) -> np.ndarray:
    rank = max(1, len(x) // 125)
    model = NMF(rank, init="random", solver="mu", max_iter=20, tol=0, random_state=0)
    return model.fit_transform(x)


if __name__ == "__main__":
    main(inputs, compute)
