"""Where a product goes: C = alpha·P + beta·C, applied as each block of P arrives."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetmm.host.hands import Hands
from hetmm.operands.stacks import Stack
from hetmm.planning.shapes import Tile, divide_under, halves, overlap

_SMALL_SQUARE = 128
_POURED_ENTRIES = 1 << 21


@dataclass(frozen=True)
class Destination:
    stack: Stack
    dtype: np.dtype
    """The type in which P is summed."""
    rounded: np.dtype
    """The type to which it is rounded, once: float16 for float16 operands, otherwise `dtype`."""
    alpha: Any = 1
    beta: Any = 0
    symmetric: bool = False
    """Only P's diagonal and what is above it count, and they are mirrored."""

    @property
    def plain(self) -> bool:
        """Whether storing a block is a mere copy."""
        return bool(self.alpha == 1 and self.beta == 0) and self.rounded in (
            self.dtype,
            self.stack.dtype,
        )

    def window(self, tile: Tile) -> np.ndarray | None:
        """The tile's place in C, if an engine may compute straight into it."""
        clear_of_mirrors = tile.rows == tile.columns or tile.rows.stop <= tile.columns.start
        if (
            self.plain
            and self.stack.dtype == self.dtype
            and (clear_of_mirrors or not self.symmetric)
        ):
            return self.stack.view(tile.items, tile.rows, tile.columns)
        return None

    def write(self, tile: Tile, block: np.ndarray, hands: Hands) -> None:
        if self.symmetric:
            self._write_upper(tile.items, tile.rows, tile.columns, block, hands)
        else:
            self._store(tile.items, tile.rows, tile.columns, block, hands)

    def pour(self, whole: Tile, product: Stack, hands: Hands) -> None:
        """Write all of a product that was computed elsewhere."""
        columns = min(len(whole.columns), 4096)
        rows = min(len(whole.rows), _POURED_ENTRIES // columns)
        for spans in itertools.product(
            divide_under(whole.items, _POURED_ENTRIES // (rows * columns)),
            divide_under(whole.rows, rows),
            divide_under(whole.columns, columns),
        ):
            self.write(Tile(*spans, whole.inner), product.read(*spans), hands)

    def _write_upper(
        self, items: range, rows: range, columns: range, block: np.ndarray, hands: Hands
    ) -> None:
        """Halve the block until its parts lie to one side of the diagonal, or are small squares."""
        if not (rows and columns) or rows.start >= columns.stop:
            return
        crossed = overlap(rows, columns)
        if not crossed:
            self._store(items, rows, columns, block, hands)
            self._store(items, columns, rows, block.swapaxes(1, 2), hands)
        elif rows == columns and len(rows) <= _SMALL_SQUARE:
            upper = np.tri(len(rows), dtype=bool).T
            self._store(items, rows, rows, np.where(upper, block, block.swapaxes(1, 2)), hands)
        else:
            middle = halves(crossed) if rows == columns else (crossed,)
            for i, j in itertools.product(_around(rows, middle), _around(columns, middle)):
                part = block[:, _within(i, rows), _within(j, columns)]
                self._write_upper(items, i, j, part, hands)

    def _store(
        self, items: range, rows: range, columns: range, block: np.ndarray, hands: Hands
    ) -> None:
        target = view = self.stack.view(items, rows, columns)
        if view is None and self.plain and block.dtype == self.stack.dtype:
            self.stack.write(items, rows, columns, block)
            return
        if target is None:
            target = np.empty((len(items), len(rows), len(columns)), self.stack.dtype)
            if self.beta != 0:
                target[...] = self.stack.read(items, rows, columns)
        if self.plain:
            hands.copy(target, block)
        else:
            hands.apply(self._blend, target, block)
        if view is None:
            self.stack.write(items, rows, columns, target)

    def _blend(self, target: np.ndarray, block: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            value = _scaled(block, self.alpha)
            if self.beta != 0:
                value = value + _scaled(target.astype(self.dtype, copy=False), self.beta)
            np.copyto(target, value.astype(self.rounded, copy=False), casting="unsafe")


def _scaled(block: np.ndarray, factor: Any) -> np.ndarray:
    """Multiplying by a complex 1 would turn inf into NaN."""
    return block if factor == 1 else block * factor


def _around(span: range, middle: tuple[range, ...]) -> tuple[range, ...]:
    return range(span.start, middle[0].start), *middle, range(middle[-1].stop, span.stop)


def _within(part: range, span: range) -> slice:
    return slice(part.start - span.start, part.stop - span.start)
