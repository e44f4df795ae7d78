"""Orthogonalise a 4096 × 8192 float32 gradient by five Newton–Schulz steps, as Muon does."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian(scaled(scale, 4096, 8192), "float32"),)


def compute(gradient: np.ndarray) -> np.ndarray:
    x = gradient / np.linalg.norm(gradient)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
    return x


if __name__ == "__main__":
    main(inputs, compute)
