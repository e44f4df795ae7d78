"""What a factorization is written in: views of matrices, and the operations of their place.

The same algorithm runs on matrices that lie on a device and on those that lie on the host.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Diagonals = tuple[float, float]
"""The least and the greatest of an entry's column less its row."""

EVERY = -math.inf, math.inf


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

    The first four operations are leaves. Each returns False, with nothing done, if the caller must
    halve the piece instead.
    """

    def cholesky(self, a: Matrix) -> bool:
        """Make these rows, which begin on the diagonal, those of the upper factor."""

    def lu(self, a: Matrix) -> bool:
        """Factor these columns, which begin on the diagonal, and interchange whole rows."""

    def qr(self, a: Matrix, r: Matrix, triangle: Matrix) -> bool:
        """Do as `halving.qr` does, to a matrix that is not wide."""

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

    def assign(
        self, c: Matrix, a: Matrix | None = None, factor: float = 1, diagonals: Diagonals = EVERY
    ) -> None:
        """c = factor·a, or zeros, on those diagonals. One row stands for all of them."""

    def finish(self, a: Matrix) -> None:
        """These rows of a whole matrix, and all above them, will not change again."""


RUN = 32
"""The columns that `reduce` takes."""


class Reduction(enum.IntEnum):
    """The rows of `reduce`'s work, as in reflectors.cl. RUN each of V, W and V again come first."""

    DIAGONAL, BESIDE, N_DIAGONAL = range(3 * RUN, 3 * RUN + 3)
    ROWS = 3 * RUN + 7


class Merging(enum.IntEnum):
    """The rows of the table that secular.cl works on. It names the others."""

    ORIGINS, PLACES = 2, 5


class DevicePlace(Place, Protocol):
    """What eigenvectors need besides."""

    def column_norms(self, a: Matrix) -> np.ndarray:
        """The sums of the sizes of the entries."""

    def read_diagonal(self, a: Matrix) -> np.ndarray: ...

    def every_other_row(self, a: Matrix, first: int) -> Matrix:
        """Of a view that begins in the corner of a matrix with no source."""

    def reduce(self, a: Matrix, work: Matrix, stride: int) -> None:
        """Find the reflectors that make the first RUN columns tridiagonal. See reflectors.cl."""

    def find_roots(self, table: Matrix, count: int, reach: float) -> None:
        """From the poles and weights. The last root is within `reach` of the last pole."""

    def make_vectors(self, table: Matrix, count: int, u: Matrix, rotations: int) -> None:
        """After `find_roots`. See secular.cl."""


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
    """It is the source itself, or overlaps no source. A diagonal is one column.

    On a device it may have fewer columns than the matrix, and gets the first.
    """
    reads: Part = Part.ALL
    writes: Part = Part.ALL
    below: np.ndarray | int | None = None
    """What a triangular target has below its diagonal: this array's entries, 0, or anything."""
    checks_below: bool = False
    """The entries of the source that are not read must be finite too."""
    by_columns: bool = False
    """Its columns are needed in order, and not its rows."""
    changes: bool = False
    """The steps write to it, though it has no target."""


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
