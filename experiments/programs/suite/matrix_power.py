"""Sixteen steps of a Markov chain with 8192 states."""

import numpy as np

from experiments.programs.suite.common import Arrays, main, scaled, uniform


def inputs(scale: float) -> Arrays:
    weights = uniform(scaled(scale, 8192, 8192))
    weights /= weights.sum(axis=1, keepdims=True)
    return (weights,)


def compute(transitions: np.ndarray) -> np.ndarray:
    return np.linalg.matrix_power(transitions, 16)


if __name__ == "__main__":
    main(inputs, compute)
