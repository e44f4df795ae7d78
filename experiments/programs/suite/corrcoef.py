"""The correlations of 8192 signals, each of 32768 samples."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian(scaled(scale, 8192, 32768)),)


def compute(signals: np.ndarray) -> np.ndarray:
    return np.corrcoef(signals)


if __name__ == "__main__":
    main(inputs, compute)
