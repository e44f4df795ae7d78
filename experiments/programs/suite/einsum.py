"""The ladder term of coupled-cluster theory, with 32 occupied and 64 virtual orbitals."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    o, v = scaled(scale**0.5, 32, 64)
    return gaussian((o, o, v, v)), gaussian((v, v, v, v), seed=1)


def compute(amplitudes: np.ndarray, integrals: np.ndarray) -> np.ndarray:
    return np.einsum("ijab,abcd->ijcd", amplitudes, integrals)


if __name__ == "__main__":
    main(inputs, compute)
