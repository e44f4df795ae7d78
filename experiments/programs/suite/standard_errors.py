"""Ordinary least squares in statsmodels, with standard errors: 40000 samples, 1500 regressors."""

import numpy as np
import statsmodels.api as sm

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 40000, 1500))
    return x, x[:, 0] - 2 * x[:, 1] + gaussian((len(x),), seed=1)


def compute(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    results = sm.OLS(y, sm.add_constant(x)).fit()
    return np.array([results.params, results.bse])


if __name__ == "__main__":
    main(inputs, compute)
