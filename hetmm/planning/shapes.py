"""A product as the planner sees it, and the pieces into which it is cut. Spans are `range`s."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hetmm.profiles.kernels import NARROW_TYPES

_REAL_TYPES = {
    "float32": "float32",
    "float64": "float64",
    "complex64": "float32",
    "complex128": "float64",
    "int64": "int64",
    "uint64": "int64",
    **{name: "int32" for name in NARROW_TYPES if "float" not in name},
}


class Side(NamedTuple):
    """What matters about one operand, apart from its shape."""

    stacked: bool = True
    """False if one matrix serves every product of the stack."""
    kept: bool = False
    """Its blocks stay on the devices between calls."""
    shared: bool = False
    """Other products of the same job use it too."""
    narrow: str | None = None
    """Its own type, if that is narrower than the product's and a device can widen it."""

    @property
    def steady(self) -> bool:
        """Whether it must be cut the same way whatever it meets, so its blocks are found again."""
        return self.kept or self.shared


_PLAIN = Side()


@dataclass(frozen=True)
class Problem:
    """`count` products of m × k by k × n, summed in `dtype`."""

    m: int
    n: int
    k: int
    dtype: str = "float32"
    itemsize: int = 4
    count: int = 1
    precision: str = "highest"
    symmetric: bool = False
    """It is X.T @ X: only tiles that reach the diagonal or lie above it are computed."""
    squared: bool = False
    """It is A @ A: a block that goes up for one side may be prepared for both."""
    suits_blas: bool = True
    """BLAS can work on the arrays as they lie, with no copies."""
    blended: bool = False
    """It could, but that C takes alpha·P + beta·C."""
    pinning: str | None = None
    """Devices with this `pinning` can copy A, B and C where they lie."""
    stackable: bool = True
    """Several products may share a tile. They may not if they are all the same product."""
    fewest_launches: bool = False
    """Take the largest tiles that fit, since other products will overlap with this one."""
    levels: int = 0
    """Of Winograd's recursion. The planner sets this."""
    left: Side = _PLAIN
    right: Side = _PLAIN
    narrow_result: str | None = None
    """The type to which a device may round the sums, if C takes them with nothing else done."""

    @property
    def real_dtype(self) -> str | None:
        """The type that a kernel would compute in, or None if this is NumPy's work alone."""
        if self.dtype == "bool" and self.k >= 2**32:  # a count of true terms could wrap to zero
            return None
        return _REAL_TYPES.get(self.dtype)

    @property
    def real_bytes(self) -> int:
        return max(4, self.itemsize // self.reals)

    @property
    def floating(self) -> bool:
        """Whether it is of a type that BLAS has."""
        return self.real_dtype in ("float32", "float64")

    @property
    def result_dtype(self) -> str:
        """The type in which tiles come down."""
        return self.narrow_result or self.dtype

    def travels_as(self, side: Side, levels: int = 0) -> str:
        """The type in which an operand's blocks go up. Winograd's sums cannot widen them."""
        return self.dtype if levels else side.narrow or self.dtype

    def bytes_of(self, dtype: str) -> int:
        """Of an entry that travels."""
        return NARROW_TYPES.get(dtype, self.itemsize)

    @property
    def reals(self) -> int:
        """Real numbers in an entry."""
        return 2 if self.dtype.startswith("complex") else 1

    @property
    def flops_per_term(self) -> int:
        return 2 * self.reals**2

    @property
    def flops(self) -> int:
        return self.whole.terms * self.flops_per_term

    @property
    def least_bytes(self) -> int:
        """Of A, B and C, with each matrix counted once."""

        def operand(side: Side, rows: int) -> int:
            matrices = self.count if side.stacked else 1
            return matrices * rows * self.k * self.bytes_of(self.travels_as(side))

        right = 0 if self.symmetric or self.squared else operand(self.right, self.n)
        result = self.count * self.m * self.n * self.bytes_of(self.result_dtype)
        return operand(self.left, self.m) + right + result

    @property
    def whole(self) -> Tile:
        return Tile(range(self.count), range(self.m), range(self.n), range(self.k), self.symmetric)


class Tile(NamedTuple):
    """A block of C, for some products of the stack, summed over `inner`."""

    items: range
    rows: range
    columns: range
    inner: range
    """All of k, unless k is split among engines."""
    symmetric: bool = False
    """Only its entries on and above C's diagonal count."""
    part: int = 0
    """Which of a job's products it belongs to. Each part of a split k is one."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.items), len(self.rows), len(self.columns)

    @property
    def lines(self) -> int:
        """A tile is committed line by line: row by row of its first item, then of the next."""
        return len(self.items) * len(self.rows)

    @property
    def terms(self) -> int:
        """The multiply-adds that count."""
        entries = len(self.rows) * len(self.columns)
        if self.symmetric:
            crossed = overlap(self.rows, self.columns)
            above = len(range(self.rows.start, min(self.rows.stop, self.columns.start)))
            entries = above * len(self.columns)
            entries += (
                len(crossed) * (2 * self.columns.stop - crossed.start - crossed.stop + 1) // 2
            )
        return len(self.items) * entries * len(self.inner)

    def piece(self, first_line: int, shape: tuple[int, ...]) -> Tile:
        """The part that an array of `shape` fills: whole items, or rows of one."""
        item, row = divmod(first_line, len(self.rows))
        items, rows = self.items[item : item + shape[0]], self.rows[row : row + shape[1]]
        return Tile(items, rows, self.columns, self.inner, self.symmetric, self.part)

    def after(self, lines: int) -> Iterator[Tile]:
        """What is left when the first `lines` are done."""
        item, row = divmod(lines, len(self.rows))
        if row:
            yield self._replace(items=self.items[item : item + 1], rows=self.rows[row:])
            item += 1
        if item < len(self.items):
            yield self._replace(items=self.items[item:])


@dataclass(frozen=True)
class TileShape:
    """The size that none of a plan's tiles exceeds."""

    count: int
    rows: int
    columns: int

    @property
    def entries(self) -> int:
        return self.count * self.rows * self.columns


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def halves(span: range) -> tuple[range, range]:
    """The cut of a quadrant: ⌈·/2⌉, then ⌊·/2⌋."""
    middle = (len(span) + 1) // 2
    return span[:middle], span[middle:]


def divide(span: range, pieces: int) -> Iterator[range]:
    """Cut into nearly equal spans, largest first, at multiples of a kernel-friendly size."""
    return filter(None, (nth_piece(span, pieces, index) for index in range(pieces)))


def nth_piece(span: range, pieces: int, index: int) -> range:
    """One of the spans that `divide` gives, without those before it."""
    granule = _granule(len(span), pieces)
    size, larger = divmod(math.ceil(len(span) / granule), pieces)
    start = (index * size + min(index, larger)) * granule
    return span[start : start + (size + (index < larger)) * granule]


def largest_piece(length: int, pieces: int) -> int:
    """The length of the first span that `divide` gives."""
    granule = _granule(length, pieces)
    return min(length, math.ceil(math.ceil(length / granule) / pieces) * granule)


def divide_under(span: range, limit: int) -> Iterator[range]:
    """Cut into the fewest nearly equal spans of at most `limit`."""
    return divide(span, pieces_under(len(span), limit))


def pieces_under(length: int, limit: int) -> int:
    pieces = math.ceil(length / limit)
    while largest_piece(length, pieces) > limit:
        pieces += 1 + pieces // 16
    return pieces


def _granule(length: int, pieces: int) -> int:
    """128, the edge of a work-group's tile; or a smaller power of two if the pieces are small."""
    size = math.ceil(length / pieces)
    return 128 if size >= 128 else 1 << max(size.bit_length() - 2, 0)
