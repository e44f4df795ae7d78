"""The propagator exp(−iHt) of a Hamiltonian with 4000 states."""

import numpy as np
from scipy.linalg import expm

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    couplings = gaussian(scaled(scale, 4000, 4000))
    return ((couplings + couplings.T) / len(couplings) ** 0.5,)


def compute(hamiltonian: np.ndarray) -> np.ndarray:
    return expm(-5j * hamiltonian)


if __name__ == "__main__":
    main(inputs, compute)
