"""Change the basis of all four indices of a tensor, with 112 orbitals to each."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    (n,) = scaled(scale, 112)
    return gaussian((n, n, n, n)), gaussian((n, n), seed=1)


def compute(integrals: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.einsum("pqrs,pi,qj,rk,sl->ijkl", integrals, c, c, c, c, optimize=True)


if __name__ == "__main__":
    main(inputs, compute)
