"""Ridge regression on 60000 samples of 4096 features."""

import numpy as np
from sklearn.linear_model import Ridge

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 60000, 4096))
    return x, x[:, 0] - 2 * x[:, 1] + gaussian((len(x),), seed=1)


def compute(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return Ridge(alpha=1.0).fit(x, y).coef_


if __name__ == "__main__":
    main(inputs, compute)
