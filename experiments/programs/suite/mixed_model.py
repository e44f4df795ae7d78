"""The heritability of a trait in 8000 individuals with 20000 markers, by four steps of AI-REML."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    markers = gaussian(scaled(scale, 8000, 20000))
    effects = gaussian((markers.shape[1],), seed=1) / markers.shape[1] ** 0.5
    return markers, markers @ effects + gaussian((len(markers),), seed=2)


def compute(markers: np.ndarray, y: np.ndarray) -> np.ndarray:
    n, variances = len(y), np.full(2, y.var() / 2)
    kinship = markers @ markers.T / markers.shape[1]
    for _ in range(4):
        covariance = variances[0] * kinship
        covariance[np.diag_indices(n)] += variances[1]
        inverse = cho_solve(cho_factor(covariance, lower=True), np.eye(n))
        weights = inverse.sum(axis=1)
        projection = inverse - np.outer(weights, weights / weights.sum())
        py = projection @ y
        working = np.column_stack([kinship @ py, py])
        score = py @ working - [np.vdot(projection, kinship), np.trace(projection)]
        step = np.linalg.solve(working.T @ projection @ working, score)
        variances = np.maximum(variances + step, 0.01)
    return variances


if __name__ == "__main__":
    main(inputs, compute)
