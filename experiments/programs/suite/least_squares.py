"""Ordinary least squares in scikit-learn, on 60000 samples of 2000 features."""

import numpy as np
from sklearn.linear_model import LinearRegression

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 60000, 2000))
    return x, x[:, 0] - 2 * x[:, 1] + gaussian((len(x),), seed=1)


def compute(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return LinearRegression().fit(x, y).coef_


if __name__ == "__main__":
    main(inputs, compute)
