"""What a factorization is written in: views of matrices, and the operations of their place.

The same algorithm runs on matrices that lie on a device and on those that lie on the host.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


class Matrix(NamedTuple):
    """A view. Its position and shape are those after any transposing."""

    place: Place
    store: Any
    """The whole matrix, as its place knows it."""
    rows: int
    columns: int
    row: int = 0
    column: int = 0
    transposed: bool = False
    conjugated: bool = False
    """A view that is either of these is only read."""

    def part(self, row: int, column: int, rows: int = -1, columns: int = -1) -> Matrix:
        """The view that begins at (row, column). By default it reaches to this one's edges."""
        place, store, height, width, top, left, transposed, conjugated = self
        rows = height - row if rows < 0 else rows
        columns = width - column if columns < 0 else columns
        return Matrix(place, store, rows, columns, top + row, left + column, transposed, conjugated)

    @property
    def T(self) -> Matrix:
        place, store, rows, columns, row, column, transposed, conjugated = self
        return Matrix(place, store, columns, rows, column, row, not transposed, conjugated)

    @property
    def H(self) -> Matrix:
        place, store, rows, columns, row, column, transposed, conjugated = self
        return Matrix(place, store, columns, rows, column, row, not transposed, not conjugated)


class Place(Protocol):
    """Where matrices lie. It also holds LU's pivots: for each row, the row that it changed with.

    The first three operations are leaves. Each returns False, with nothing done, if the caller must
    halve the piece instead.
    """

    def cholesky(self, a: Matrix) -> bool:
        """Make these rows, which begin on the diagonal, those of the upper factor."""

    def lu(self, a: Matrix) -> bool:
        """Factor these columns, which begin on the diagonal, and interchange whole rows."""

    def solve(self, t: Matrix, b: Matrix, lower: bool, unit: bool) -> bool:
        """b becomes t⁻¹·b, for one triangle of t. A `unit` diagonal is not read."""

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, upper: bool = False) -> None:
        """c −= a·b. If only the `upper` part is wanted, the rest becomes undefined."""

    def interchange(self, b: Matrix, backward: bool = False) -> None:
        """Make all the interchanges in another whole matrix, or undo them if `backward`."""

    def read(self, a: Matrix) -> np.ndarray:
        """A copy on the host. It waits for all earlier work, and suits only small views."""

    def write(self, a: Matrix, values: np.ndarray) -> None:
        """The reverse of `read`."""


class Part(enum.IntEnum):
    """The entries of a matrix that count. No others are read. A lower triangle is transposed."""

    ALL, UPPER, HERMITIAN, ABOVE, DIAGONAL = range(5)
    """HERMITIAN is the upper triangle with a real diagonal, and ABOVE is that with none."""


class Operand(NamedTuple):
    """Where one of a routine's matrices comes from, and where it goes. Any layout will do."""

    shape: tuple[int, int]
    source: np.ndarray | None
    """None stands for the identity."""
    target: np.ndarray | None = None
    """It is the source itself, or overlaps no source. A diagonal is one column."""
    reads: Part = Part.ALL
    writes: Part = Part.ALL
    below: np.ndarray | int | None = None
    """What a triangular target has below its diagonal: this array's entries, 0, or anything."""
    checks_below: bool = False
    """The entries of the source that are not read must be finite too."""
    by_columns: bool = False
    """Its columns are needed in order, and not its rows."""


@dataclass(frozen=True)
class Routine:
    """An algorithm with its data. `steps` is given a `Matrix` for each operand."""

    steps: Callable[..., None]
    operands: tuple[Operand, ...]
    dtype: np.dtype
    """Of the arithmetic."""
    pivots: np.ndarray | None = None
    """int32, counted from 0. They are read if the steps only interchange, and else written."""


class Outcome(enum.Enum):
    DONE = enum.auto()
    NONFINITE = enum.auto()
    """It is done, and the targets hold inf or NaN."""
    DECLINED = enum.auto()
    """The data is for LAPACK, as when a source holds inf or NaN. The targets are undefined."""
    AGAIN = enum.auto()
    """The targets are undefined, but another try will go better."""
