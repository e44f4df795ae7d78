"""What takes a product's tiles: C = alpha·P + beta·C, applied as each block of P arrives."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from hetmm.host.copier import Copier
from hetmm.operands.sources import Source
from hetmm.planning.shapes import Tile, divide_under, halves, overlap

_SMALL_SQUARE = 128
_POURED_ENTRIES = 1 << 21


class Sink:
    def __init__(
        self, c: Source, dtype: np.dtype, rounded: np.dtype, alpha: Any = 1, beta: Any = 0
    ) -> None:
        """P is summed in `dtype`, and rounded once: to float16 for float16 operands."""
        self.dtype = dtype
        self.plain = bool(alpha == 1 and beta == 0) and rounded in (dtype, c.dtype)
        """Whether storing a block is a mere copy."""
        self._c, self.reads = c, beta != 0
        self._scalars = (alpha, beta) if rounded == dtype else None
        self._blend = functools.partial(_blend, alpha=alpha, beta=beta, rounded=rounded)

    def window(self, tile: Tile) -> np.ndarray | None:
        """The tile's place in C, if an engine may compute straight into it."""
        mirrored = tile.symmetric and tile.rows != tile.columns
        if mirrored and tile.rows.stop > tile.columns.start:
            return None
        if self.plain and self._c.dtype == self.dtype:
            return self._c.view(tile.items, tile.rows, tile.columns)
        return None

    def write(self, tile: Tile, block: np.ndarray, copier: Copier) -> None:
        """The copier may still be reading `block` when this returns."""
        store = self._write_upper if tile.symmetric else self._store
        store(tile.items, tile.rows, tile.columns, block, copier)

    def pour(self, whole: Tile, product: Source) -> None:
        """Write all of a product that was computed elsewhere."""
        columns = min(len(whole.columns), 4096)
        rows = min(len(whole.rows), _POURED_ENTRIES // columns)
        for spans in itertools.product(
            divide_under(whole.items, _POURED_ENTRIES // (rows * columns)),
            divide_under(whole.rows, rows),
            divide_under(whole.columns, columns),
        ):
            self.write(Tile(*spans, whole.inner, whole.symmetric), product.read(*spans), Copier())

    def _write_upper(
        self, items: range, rows: range, columns: range, block: np.ndarray, copier: Copier
    ) -> None:
        """Halve the block until its parts lie to one side of the diagonal, or are small squares."""
        if not (rows and columns) or rows.start >= columns.stop:
            return
        view = self._c.view(items, rows, rows) if self.plain and rows == columns else None
        if view is not None and copier.start_mirroring(view, block):
            return
        crossed = overlap(rows, columns)
        if not crossed:
            self._store(items, rows, columns, block, copier)
            self._store(items, columns, rows, block.swapaxes(1, 2), copier)
        elif rows == columns and len(rows) <= _SMALL_SQUARE:
            upper = np.tri(len(rows), dtype=bool).T
            self._store(items, rows, rows, np.where(upper, block, block.swapaxes(1, 2)), copier)
        else:
            middle = halves(crossed) if rows == columns else (crossed,)
            for i, j in itertools.product(_around(rows, middle), _around(columns, middle)):
                part = block[:, _within(i, rows), _within(j, columns)]
                self._write_upper(items, i, j, part, copier)

    def _store(
        self, items: range, rows: range, columns: range, block: np.ndarray, copier: Copier
    ) -> None:
        view = self._c.view(items, rows, columns)
        if view is not None and self.plain:
            copier.start_copy(view, block)
        elif view is not None:
            if not (self._scalars and copier.start_blending(view, block, *self._scalars)):
                copier.apply(functools.partial(self._blend, copier), view, block)
        elif self.plain and block.dtype == self._c.dtype:
            self._c.write(items, rows, columns, block)
        else:
            target = np.empty((len(items), len(rows), len(columns)), self._c.dtype)
            if self.reads:
                target[...] = self._c.read(items, rows, columns)
            copier.apply(functools.partial(self._blend, copier), target, block)
            self._c.write(items, rows, columns, target)


def _blend(
    copier: Copier, target: np.ndarray, block: np.ndarray, alpha: Any, beta: Any, rounded: np.dtype
) -> None:
    with np.errstate(all="ignore"):
        value = _scaled(block, alpha)
        if beta != 0:
            value = value + _scaled(_as_type(copier, target, block.dtype), beta)
        copier.convert(
            target, value if rounded == target.dtype else _as_type(copier, value, rounded)
        )


def _as_type(copier: Copier, block: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if block.dtype == dtype:
        return block
    copier.convert(converted := np.empty(block.shape, dtype), block)
    return converted


def _scaled(block: np.ndarray, factor: Any) -> np.ndarray:
    """Multiplying by a complex 1 would turn inf into NaN."""
    return block if factor == 1 else block * factor


def _around(span: range, middle: tuple[range, ...]) -> tuple[range, ...]:
    return range(span.start, middle[0].start), *middle, range(middle[-1].stop, span.stop)


def _within(part: range, span: range) -> slice:
    return slice(part.start - span.start, part.stop - span.start)
