"""Staging memory that several engines upload from, so that a block is packed once for all of them.

The first engine to want a chunk has it packed, and the others find it. Two rules make that safe:

- No engine waits for another's next move. Any thread can finish a chunk that is being packed, and
  one that has been overwritten is packed again. A lock is held only to pin or to copy, and never
  with another.
- Each user of a chunk gets an array of its own, which the copying threads and the driver's event
  keep alive for as long as they use it. Memory is reused only when no such array is left, so an
  engine that fails or is stopped has nothing to give back.

Only engines' own threads come here, and Ctrl-C never lands on those.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import pinned
from hetmm.host.copier import Channel
from hetmm.host.threads import Lock
from hetmm.planning import cost
from hetmm.profiles.kernels import Extent, round_up


class Chunk:
    """The engine that packs it must ask for its `extent` before its channel drops the job."""

    def __init__(self, offset: int) -> None:
        self.offset, self._lock = offset, Lock()
        self._state: tuple[Channel, int] | Extent | None = None
        """Nothing yet; then the job that packs it; then what that found."""

    def start_packing(self, channel: Channel, staged: np.ndarray, piece: np.ndarray) -> bool:
        """False if another engine already has."""
        with self._lock:
            if self._state is not None:
                return False
            self._state = channel, channel.start_packing(staged, piece)
            return True

    def is_packed(self) -> bool:
        state = self._state
        return isinstance(state, Extent) or (state is not None and state[0].is_done(state[1]))

    def extent(self) -> Extent:
        """Finish the packing, whoever began it, and say what it found."""
        with self._lock:
            assert self._state is not None
            if not isinstance(self._state, Extent):
                channel, job = self._state
                self._state = channel.extent(job)
            return self._state


class _Segment:
    """One allocation. It is filled with the chunks of one job, and emptied whole."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.empty_for(None)

    def empty_for(self, job: object) -> None:
        self.job, self.end = job, 0
        self.chunks: dict[Hashable, Chunk] = {}
        self._arrays: list[weakref.ref[np.ndarray]] = []

    @property
    def in_use(self) -> bool:
        return any(array() is not None for array in self._arrays)

    def take(
        self, key: Hashable, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[Chunk, np.ndarray]:
        chunk = self.chunks.setdefault(key, Chunk(self.end))
        staged = np.ndarray(shape, dtype, self.memory, chunk.offset)
        self.end = max(self.end, round_up(chunk.offset + staged.nbytes, pinned.PAGE_BYTES))
        self._arrays.append(weakref.ref(staged))
        return chunk, staged


class SharedStaging:
    """The chunks that were packed last, for those of a scheduler's engines that pin alike."""

    def __init__(self, context: cl.Context) -> None:
        self._context, self._lock = context, Lock()
        self._segments: list[_Segment] = []
        """In the order filled."""
        self._refused = False
        """The driver would pin no more."""

    def take(
        self, job: object, key: Hashable, piece: np.ndarray, dtype: np.dtype, engines: int
    ) -> tuple[Chunk, np.ndarray] | None:
        """The job's chunk with this key, found or new, and its memory. None if there is no room."""
        with self._lock:
            holders = (x for x in self._segments if x.job is job and key in x.chunks)
            segment = next(holders, None) or self._room(job, piece.size * dtype.itemsize, engines)
            return segment.take(key, piece.shape, dtype) if segment else None

    def _room(self, job: object, size_bytes: int, engines: int) -> _Segment | None:
        """In the newest segment; else in an earlier job's, a new one, or the oldest not in use."""
        segments, segment_bytes = self._segments, cost.UPLOAD_RING_BYTES
        if size_bytes > segment_bytes:
            return None
        if segments and segments[-1].job is job and segments[-1].end + size_bytes <= segment_bytes:
            return segments[-1]
        segment = next((each for each in segments if not each.in_use), None)
        may_grow = len(segments) < engines * cost.SHARED_SEGMENTS and not self._refused
        if may_grow and (segment is None or segment.job is job):
            try:
                segments.append(segment := _Segment(pinned.allocate(self._context, segment_bytes)))
            except cl.Error:
                self._refused = True
        if segment:
            segment.empty_for(job)
            segments.remove(segment)
            segments.append(segment)
        return segment
