"""Fit a Gaussian process to 12000 points, and predict 6000 others with their deviations."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x, new = gaussian((*scaled(scale, 12000), 6)), gaussian((*scaled(scale, 6000), 6), seed=1)
    return x, np.sin(x).sum(axis=1) + 0.3 * gaussian((len(x),), seed=2), new


def compute(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    model = GaussianProcessRegressor(RBF(2.0), alpha=0.1, optimizer=None).fit(x, y)
    return np.array(model.predict(new, return_std=True))


if __name__ == "__main__":
    main(inputs, compute)
