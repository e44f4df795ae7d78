"""Separate matrices as one stack. They may differ in shape, if no block mixes two shapes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from hetmm.planning.shapes import as_slice


class ListStack:
    """A `Stack`. Two matrices have equal `identities` only if they are the same view of memory."""

    repeats = False

    def __init__(
        self, matrices: Sequence[np.ndarray], identities: Sequence[Hashable], dtype: np.dtype
    ) -> None:
        self.dtype = dtype
        self._matrices, self._identities = matrices, identities

    def place(self, items: range) -> Hashable:
        return self._identities[items.start] if self._is_one(items) else items

    def view(self, items: range, rows: range, columns: range) -> np.ndarray | None:
        if not self._is_one(items):
            return None
        return self._matrices[items.start][np.newaxis, as_slice(rows), as_slice(columns)]

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        if (view := self.view(items, rows, columns)) is not None:
            return view
        blocks = self._blocks(items, rows, columns)
        if abs(blocks[0].strides[0]) < abs(blocks[0].strides[1]):  # gather them as they lie
            return np.array([block.T for block in blocks]).swapaxes(1, 2)
        return np.array(blocks)

    def write(self, items: range, rows: range, columns: range, block: np.ndarray) -> None:
        for target, matrix in zip(self._blocks(items, rows, columns), block, strict=True):
            target[...] = matrix

    def _blocks(self, items: range, rows: range, columns: range) -> Sequence[np.ndarray]:
        matrices = self._matrices[as_slice(items)]
        if matrices[0].shape == (len(rows), len(columns)):
            return matrices
        return [matrix[as_slice(rows), as_slice(columns)] for matrix in matrices]

    def _is_one(self, items: range) -> bool:
        first = self._identities[items.start]
        return all(self._identities[item] == first for item in reversed(items))
