"""The 200 largest singular values of a 30000 × 10000 matrix."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian(scaled(scale, 30000, 10000)),)


def compute(matrix: np.ndarray) -> np.ndarray:
    return randomized_svd(matrix, max(1, matrix.shape[1] // 50), random_state=0)[1]


if __name__ == "__main__":
    main(inputs, compute)
