"""Kernel ridge regression on 16000 samples of 1000 features."""

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 16000, 1000))
    return x, np.tanh(x[:, 0] * x[:, 1])


def compute(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return KernelRidge(alpha=0.1, kernel="rbf").fit(x, y).dual_coef_


if __name__ == "__main__":
    main(inputs, compute)
