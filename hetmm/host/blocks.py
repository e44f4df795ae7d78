"""Copies and scans of matrices and their triangles, however they lie, on many threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetmm.host import processor
from hetmm.host.copier import Channel
from hetmm.host.threads import Workers, get_ident

_SMALL_SQUARE, _STRIPS = 128, 16
_BAND_BYTES = 1 << 20  # which stay in a core's cache
_MOST_THREADS = 16


def by_rows(matrix: np.ndarray) -> bool:
    """Whether its rows, and not its columns, are the better lines to copy."""
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    return rows == 1 or (columns > 1 and abs(across) <= abs(down))


def lines_of(matrix: np.ndarray) -> np.ndarray:
    """As the copier takes it: one plane of lines."""
    return (matrix if by_rows(matrix) else matrix.T)[np.newaxis]


def start_copy(channel: Channel, target: np.ndarray, source: np.ndarray | int, *box: slice) -> None:
    """Copy that box, or all, of a matrix; or fill it with a number."""
    if not (target := target[box]).size:
        return
    lines = lines_of(target)
    if isinstance(source, int):
        given = np.broadcast_to(np.full(lines.shape[2], source, target.dtype), lines.shape)
    else:
        given = (source[box] if by_rows(target) else source[box].T)[np.newaxis]
    channel.start_copy(lines, given)


def start_copy_below(
    channel: Channel, target: np.ndarray, source: np.ndarray | int, start: int, stop: int
) -> None:
    """Copy what is below the diagonal, in the square from `start` to `stop`."""
    if stop - start <= _SMALL_SQUARE:
        box = np.s_[start:stop, start:stop]
        given = source if isinstance(source, int) else source[box]
        np.copyto(target[box], given, "unsafe", where=np.tri(stop - start, k=-1, dtype=bool))
        return
    middle = (start + stop) // 2
    start_copy(channel, target, source, slice(middle, stop), slice(start, middle))
    start_copy_below(channel, target, source, start, middle)
    start_copy_below(channel, target, source, middle, stop)


def in_threads(function: Callable[[Any], object], bands: Sequence[Any], least: int = 4) -> None:
    """For work that the copying threads cannot do, and that NumPy does without the GIL.

    A thread has at `least` so many bands, to repay its start.
    """
    if (threads := min(len(bands) // least, processor.cores(), _MOST_THREADS)) > 1:
        Workers(threads, "hetmm-convert").each(function, zip(bands))
    else:
        for band in bands:
            function(band)


def bands_of(matrix: np.ndarray) -> list[slice]:
    """Of its rows."""
    step = max(8, _BAND_BYTES // matrix[0].nbytes)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def sum_of_bands(function: Callable[[slice], Any], matrix: np.ndarray) -> Any:
    totals: dict[int, Any] = {}

    def add(rows: slice) -> None:
        with np.errstate(all="ignore"):
            totals[get_ident()] = totals.get(get_ident(), 0) + function(rows)

    in_threads(add, bands_of(matrix))
    return sum(totals.values())


def is_symmetric(a: np.ndarray, conjugated: bool) -> bool:
    def differs(rows: slice) -> bool:
        beside, below = a[rows, rows.start :], a[rows.start :, rows].T
        return not np.array_equal(beside.conj() if conjugated else beside, below)

    return not (differs(slice(0, 1)) or sum_of_bands(differs, a))


def mirror(a: np.ndarray, conjugated: bool) -> None:
    """Make a square symmetric or, if `conjugated`, Hermitian, from its upper triangle."""

    def fill(rows: slice) -> None:
        above = a[rows, rows.start :].T
        wanted = np.tri(len(above), above.shape[1], -1, bool)
        np.copyto(a[rows.start :, rows], above.conj() if conjugated else above, where=wanted)

    in_threads(fill, bands_of(a))
    if conjugated:
        np.fill_diagonal(a, a.diagonal().real)


def bound_on_parts(channel: Channel, matrix: np.ndarray) -> float:
    """The largest magnitude of a real or imaginary part, nearly; or inf if it is slow to find."""
    lines = lines_of(matrix)
    return channel.extent(channel.start_scan(lines)).largest if _can_scan(lines) else math.inf


def _can_scan(lines: np.ndarray) -> bool:
    native = lines.dtype.char in "fdFD" and lines.dtype.isnative and lines.flags.aligned
    return native and lines.strides[2] == lines.itemsize


class LowerScan:
    """Looks for inf and NaN on and below a square's diagonal, and perhaps a little above it."""

    def __init__(self, channel: Channel, square: np.ndarray) -> None:
        height = math.ceil(len(square) / _STRIPS)
        strips = [square[i : i + height, : i + height] for i in range(0, len(square), height)]
        self._channel, self._jobs, self._finite = channel, [], True
        for strip in map(lines_of, strips):
            if _can_scan(strip):
                self._jobs.append(channel.start_scan(strip))
            else:
                self._finite &= bool(np.isfinite(strip).all())

    def is_finite(self) -> bool:
        """Ask once, before the channel is settled or is given much more to do."""
        extents = [self._channel.extent(job) for job in self._jobs]
        return self._finite and all(extent.largest < math.inf for extent in extents)
