"""Who holds what of A and B, worked out and checked alike on every rank."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hetmm.operands.arguments import Argument, result_dtype


@dataclass(frozen=True)
class Holding:
    """What a rank tells the others of its part of a matrix."""

    rows: int
    columns: int
    dtype: np.dtype

    @classmethod
    def of(cls, operand: Argument, name: str) -> Holding:
        if len(operand.shape) != 2:
            raise ValueError(f"each rank's part of {name} must be 2-D, not shape {operand.shape}")
        if operand.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers or booleans, not {operand.dtype}")
        rows, columns = map(int, operand.shape)
        return cls(rows, columns, operand.dtype.newbyteorder("="))


@dataclass(frozen=True)
class Spread:
    """A matrix on the grid."""

    rows: Sequence[range]
    """Those that each row of the grid holds."""
    columns: Sequence[range]
    dtype: np.dtype

    @classmethod
    def of(cls, blocks: Sequence[Holding], grid_columns: int, name: str) -> Spread:
        """From every rank's block, in rank order."""
        for rank, block in enumerate(blocks):
            top = rank % grid_columns
            for axis, leader in (("rows", rank - top), ("columns", top)):
                mine, theirs = getattr(block, axis), getattr(blocks[leader], axis)
                if mine != theirs:
                    raise ValueError(
                        f"the parts of {name} do not line up: "
                        f"rank {rank} has {mine} {axis}, but rank {leader} has {theirs}"
                    )
        filled = [block for block in blocks if block.rows and block.columns] or blocks[:1]
        if len(types := sorted({block.dtype.name for block in filled})) > 1:
            raise TypeError(f"{name} must have one type on all ranks, not {' and '.join(types)}")
        return cls(
            _end_to_end([block.rows for block in blocks[::grid_columns]]),
            _end_to_end([block.columns for block in blocks[:grid_columns]]),
            filled[0].dtype,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows[-1].stop, self.columns[-1].stop


@dataclass(frozen=True)
class Distribution:
    a: Spread
    b: Spread

    def __post_init__(self) -> None:
        if self.a.shape[1] != self.b.shape[0]:
            raise ValueError(
                f"cannot multiply: over all ranks, A has shape {self.a.shape} "
                f"and B has shape {self.b.shape}"
            )

    @property
    def dtype(self) -> np.dtype:
        """That of the product."""
        return result_dtype(self.a.dtype, self.b.dtype, out=None)


def _end_to_end(lengths: Sequence[int]) -> list[range]:
    edges = itertools.accumulate(lengths, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))
