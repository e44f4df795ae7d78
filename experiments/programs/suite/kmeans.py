"""Twenty steps of k-means on 400000 points in 128 dimensions. Its products are all small."""

import numpy as np
from sklearn.cluster import KMeans

from experiments.programs.suite.common import Arrays, gaussian, main, scaled


def inputs(scale: float) -> Arrays:
    return (gaussian((*scaled(scale, 400_000), 128)),)


def compute(x: np.ndarray) -> np.ndarray:
    start = x[::1600]
    return KMeans(len(start), init=start, max_iter=20).fit(x).cluster_centers_


if __name__ == "__main__":
    main(inputs, compute)
