"""The 256 largest eigenvalues of a kernel matrix of 20000 points, by subspace iteration."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, kernel_matrix, main, scaled


def inputs(scale: float) -> Arrays:
    n, rank = scaled(scale, 20000, 256)
    return kernel_matrix(n), gaussian((n, rank))


def compute(kernel: np.ndarray, basis: np.ndarray) -> np.ndarray:
    for _ in range(5):
        basis = np.linalg.qr(kernel @ basis)[0]
    return np.linalg.eigvalsh(basis.T @ (kernel @ basis))


if __name__ == "__main__":
    main(inputs, compute)
