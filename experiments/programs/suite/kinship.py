"""A trait's loadings on the eigenvectors of the kinship of 6000 individuals with 20000 markers."""

import numpy as np

from experiments.programs.suite.common import Arrays, main, scaled, uniform


def inputs(scale: float) -> Arrays:
    genotypes = (3 * uniform(scaled(scale, 6000, 20000))).astype(np.int8)
    return genotypes, uniform((len(genotypes),), seed=1)


def compute(genotypes: np.ndarray, trait: np.ndarray) -> np.ndarray:
    frequencies = genotypes.mean(axis=0) / 2
    centred = genotypes - 2 * frequencies
    kinship = centred @ centred.T / (2 * frequencies @ (1 - frequencies))
    values, vectors = np.linalg.eigh(kinship)
    return np.array([values, (vectors.T @ trait) ** 2])


if __name__ == "__main__":
    main(inputs, compute)
