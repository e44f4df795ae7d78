"""Linear discriminant analysis of 40000 samples of 2000 features, in ten classes."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    x = gaussian(scaled(scale, 40000, 2000))
    classes = np.arange(len(x)) % 10
    x[:, 0] += classes
    return x, classes


def compute(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return LinearDiscriminantAnalysis().fit(x, classes).coef_


if __name__ == "__main__":
    main(inputs, compute)
