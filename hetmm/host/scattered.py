"""Separate matrices of one layout, which the copying threads take as one stack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(slots=True)
class Scattered:
    """It has those of a 3-D array's members that the direct path uses."""

    first: np.ndarray
    """The first matrix, as a stack of one. Its lines or its columns are contiguous."""
    offsets: np.ndarray
    """Of each matrix from that one, in bytes: dense int64."""
    owners: Sequence[np.ndarray]
    """They keep the memory alive."""
    ndim: ClassVar[int] = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.offsets), *self.first.shape[1:]

    @property
    def strides(self) -> tuple[int, ...]:
        return self.first.strides

    @property
    def nbytes(self) -> int:
        return len(self.offsets) * self.first.nbytes

    def swapaxes(self, one: int, other: int) -> Scattered:
        """Within each matrix."""
        return Scattered(self.first.swapaxes(one, other), self.offsets, self.owners)

    def __getitem__(self, index: tuple[slice, slice, slice]) -> Scattered:
        return Scattered(self.first[:, index[1], index[2]], self.offsets[index[0]], self.owners)


Matrices = np.ndarray | Scattered
