"""All the principal components of 16000 samples of 3000 features."""

import numpy as np
from sklearn.decomposition import PCA

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 16000, 3000))
    x *= np.linspace(2, 1, x.shape[1])
    return (x,)


def compute(x: np.ndarray) -> np.ndarray:
    return PCA(svd_solver="full").fit_transform(x)


if __name__ == "__main__":
    main(inputs, compute)
