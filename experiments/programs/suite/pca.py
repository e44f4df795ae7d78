"""Project 100000 samples of 2048 features onto their 64 principal components."""

import numpy as np
from sklearn.decomposition import PCA

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian(scaled(scale, 100_000, 2048)),)


def compute(x: np.ndarray) -> np.ndarray:
    return PCA(max(1, x.shape[1] // 32), svd_solver="covariance_eigh").fit_transform(x)


if __name__ == "__main__":
    main(inputs, compute)
