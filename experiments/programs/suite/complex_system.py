"""The currents on 9000 segments of a scatterer, for each of 180 incident waves."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    n, waves = scaled(scale, 9000, 180)
    impedances = gaussian((n, 2 * n)).view(complex)
    impedances[np.diag_indices(n)] += 2 * n**0.5
    return impedances, gaussian((n, 2 * waves), seed=1).view(complex)


def compute(impedances: np.ndarray, voltages: np.ndarray) -> np.ndarray:
    return np.linalg.solve(impedances, voltages)


if __name__ == "__main__":
    main(inputs, compute)
