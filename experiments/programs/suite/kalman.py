"""Track a point through 50000 noisy positions with a Kalman filter. No matrix is over 4 × 4."""

import numpy as np

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian((*scaled(scale, 50000), 2)).cumsum(axis=0),)


def compute(positions: np.ndarray) -> np.ndarray:
    motion, seen = np.eye(4) + np.eye(4, k=2), np.eye(2, 4)
    drift, noise = 0.01 * np.eye(4), np.eye(2)
    state, covariance, track = np.zeros(4), np.eye(4), []
    for position in positions:
        state, covariance = motion @ state, motion @ covariance @ motion.T + drift
        gain = covariance @ seen.T @ np.linalg.inv(seen @ covariance @ seen.T + noise)
        state = state + gain @ (position - seen @ state)
        covariance = covariance - gain @ seen @ covariance
        track.append(state)
    return np.array(track)


if __name__ == "__main__":
    main(inputs, compute)
