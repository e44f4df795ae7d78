"""Fit a Gaussian process to 12000 points, and draw from its prior. LAPACK does all the work."""

import numpy as np
from scipy import linalg

from experiments.programs.suite.common import Arrays, gaussian, kernel_matrix, main, scaled


def inputs(scale: float) -> Arrays:
    (n,) = scaled(scale, 12000)
    return kernel_matrix(n), gaussian((n,))


def compute(kernel: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack([np.linalg.solve(kernel, y), linalg.cholesky(kernel, lower=True) @ y])


if __name__ == "__main__":
    main(inputs, compute)
