"""Turns a call's reads and writes, which follow its tiles, into ones that follow a store's grid."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections import deque
from dataclasses import dataclass

import numpy as np

from hetmm.operands.stores import Box, Store, shape_of

_MOST_RECENT_READS = 64


@dataclass
class _Unfinished:
    room: np.ndarray
    missing: int
    """Entries. Each is written once, so a count tells when the chunk is whole."""


class Chunked:
    """A store for the length of one call, sliced by one thread at a time."""

    def __init__(self, store: Store, limit_bytes: int) -> None:
        """No slice grows past the limit, and no more than that waits in RAM to be written."""
        self.shape, self.dtype = store.shape, store.dtype
        self._store, self._limit = store, limit_bytes // max(1, store.dtype.itemsize)
        self._recent: deque[tuple[Box, np.ndarray]] = deque(maxlen=_MOST_RECENT_READS)
        self._unfinished: dict[tuple[int, ...], _Unfinished] = {}
        self._spare: list[np.ndarray] = []
        self._rooms = 0

    def __getitem__(self, box: Box) -> np.ndarray:
        """Reads whole chunks, and keeps the latest for the neighbouring blocks."""
        for held, block in reversed(self._recent):
            if _common(held, box) == box:
                return block[_within(box, held)]
        wide = self._widened(box, self._store.chunks) if self._store.chunks else box
        if wide == box or (size := math.prod(shape_of(wide))) > self._limit:
            return self._store[box]
        while self._recent and size + sum(x.size for _, x in self._recent) > self._limit // 4:
            self._recent.popleft()
        block = self._store[wide]
        self._recent.append((wide, block))
        return block[_within(box, wide)]

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        """Writes the chunks that this block completes, and holds its parts of the others.

        The store gets copies, because Zarr keeps an uncompressed chunk in memory as it is given.
        """
        grid = self._store.shards
        if not grid or math.prod(grid) > self._limit:
            self._store[box] = block
            return
        inner = tuple(
            slice(x.start + -x.start % edge, x.stop if x.stop == n else x.stop - x.stop % edge)
            for x, edge, n in zip(box, grid, self.shape, strict=True)
        )
        if min(shape_of(inner)) > 0:
            self._store[inner] = block[_within(inner, box)].copy()
        if inner == box:
            return
        wide = self._widened(box, grid)
        starts = (range(x.start, x.stop, edge) for x, edge in zip(wide, grid, strict=True))
        for corner in itertools.product(*starts):
            if not all(x.start <= i < x.stop for i, x in zip(corner, inner, strict=True)):
                chunk = self._widened(tuple(slice(i, i + 1) for i in corner), grid)
                part = _common(chunk, box)
                self._gather(chunk, part, block[_within(part, box)], grid)

    def _gather(self, chunk: Box, part: Box, values: np.ndarray, grid: tuple[int, ...]) -> None:
        corner = tuple(span.start for span in chunk)
        if corner not in self._unfinished:
            self._unfinished[corner] = _Unfinished(self._room(grid), math.prod(shape_of(chunk)))
        held = self._unfinished[corner]
        held.room[_within(part, chunk)] = values
        held.missing -= values.size
        if not held.missing:
            self._store[chunk] = held.room[_within(chunk, chunk)].copy()
            self._spare.append(self._unfinished.pop(corner).room)

    def _room(self, grid: tuple[int, ...]) -> np.ndarray:
        """For one chunk. Past the limit, rooms are in files, each as large as all before it."""
        if not self._spare:
            on_disk = (self._rooms + 1) * math.prod(grid) > self._limit
            count = self._rooms if on_disk else 1
            self._spare.extend(temporary((count, *grid), self.dtype, on_disk))
            self._rooms += count
        return self._spare.pop()

    def _widened(self, box: Box, grid: tuple[int, ...]) -> Box:
        return tuple(
            slice(x.start - x.start % edge, min(x.stop + -x.stop % edge, n))
            for x, edge, n in zip(box, grid, self.shape, strict=True)
        )


def temporary(shape: tuple[int, ...], dtype: np.dtype, on_disk: bool) -> np.ndarray:
    """Room for entries on their way to C. If C is in a file, they may not fit in RAM."""
    if not on_disk or dtype.hasobject:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _common(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs)


def _within(part: Box, whole: Box) -> Box:
    pairs = zip(part, whole, strict=True)
    return tuple(slice(x.start - y.start, x.stop - y.start) for x, y in pairs)
