"""The two ways across: through rings of pinned chunks, or by mapping memory that is shared.

The feeder's thread uploads and the drain's downloads. Arrays are 3-D: planes, lines, entries.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyopencl as cl

from hetmm.engines.meter import PACK, UPLOAD, Meter
from hetmm.engines.opencl import pinned
from hetmm.engines.opencl.events import Command
from hetmm.engines.opencl.memory import Slot
from hetmm.host.crew import Crew, Errand
from hetmm.host.extent import Extent

# Each chunk costs the host about 0.1 ms besides its copying, and pinning costs 0.4 s a GiB.
CHUNK_BYTES = 32 << 20
_UPLOAD_CHUNKS = 4
_DOWNLOAD_CHUNKS = 3

Shape = tuple[int, int, int]
Log = Callable[[Command], None]


class Link(Protocol):
    naps: bool
    """Whether long waits should poll rather than enter the driver."""
    downloads_at_once: int
    up: cl.CommandQueue
    down: cl.CommandQueue

    def upload(
        self,
        block: np.ndarray,
        dtype: np.dtype,
        slot: Slot,
        meter: Meter,
        log: Log,
        next_block: Callable[[], np.ndarray | None],
    ) -> Extent:
        """Start copying the block, densely and as `dtype`, into the slot.

        It may ask for the block that is likely to follow, and begin on that.
        """

    def settle(self) -> None:
        """Stop reading any block that did not follow after all."""

    def download(
        self, slot: Slot, offset: int, shape: Shape, dtype: np.dtype
    ) -> tuple[np.ndarray, cl.Event]:
        """Start fetching a chunk. The array is good from the event until `release`."""

    def release(self, slot: Slot, chunk: np.ndarray) -> None: ...

    def rectangle(self, block: np.ndarray, dtype: np.dtype) -> pinned.Rectangle | None:
        """The block, if the device can reach it where it lies."""


def chunks(shape: tuple[int, ...], itemsize: int) -> Iterator[tuple[int, Shape]]:
    """The first line and the shape of each chunk: whole planes, or lines of one plane."""
    planes, lines, entries = shape
    # A block of only a few chunks is cut finer, so that its copy and its transfer overlap.
    size_bytes = CHUNK_BYTES // (1 if math.prod(shape) * itemsize >= 4 * CHUNK_BYTES else 2)
    most = max(1, size_bytes // (entries * itemsize))
    if lines <= most:
        for plane in range(0, planes, most // lines):
            yield plane * lines, (min(most // lines, planes - plane), lines, entries)
        return
    even = math.ceil(lines / math.ceil(lines / most))
    for plane in range(planes):
        for line in range(0, lines, even):
            yield plane * lines + line, (1, min(even, lines - line), entries)


def profiled_queue(context: cl.Context) -> cl.CommandQueue:
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _pieces(block: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    starts = (
        (divmod(line, block.shape[1]), shape) for line, shape in chunks(block.shape, dtype.itemsize)
    )
    return [block[i : i + shape[0], j : j + shape[1]] for (i, j), shape in starts]


def _same_view(first: np.ndarray, second: np.ndarray) -> bool:
    alike = (first.shape, first.strides, first.dtype) == (
        second.shape,
        second.strides,
        second.dtype,
    )
    return alike and first.ctypes.data == second.ctypes.data


class _Packing(NamedTuple):
    piece: np.ndarray
    cell: pinned.Cell
    staged: np.ndarray
    start: float
    errand: Errand


class StagedLink:
    """For a device with its own memory. Copies from pageable memory are several times slower."""

    naps = True
    downloads_at_once = _DOWNLOAD_CHUNKS

    def __init__(self, context: cl.Context, crew: Crew) -> None:
        self.up, self.down = profiled_queue(context), profiled_queue(context)
        self._context, self._crew = context, crew
        self._up_ring = pinned.Ring(context, _UPLOAD_CHUNKS)
        self._down_ring = pinned.Ring(context, _DOWNLOAD_CHUNKS)
        self._packing: _Packing | None = None
        self._pack_seconds = 0.0

    def upload(
        self,
        block: np.ndarray,
        dtype: np.dtype,
        slot: Slot,
        meter: Meter,
        log: Log,
        next_block: Callable[[], np.ndarray | None],
    ) -> Extent:
        """The crew is always a chunk ahead, so that it need not wait for Python."""
        meter.bytes_to_device += block.size * dtype.itemsize
        if rectangle := self.rectangle(block, dtype):
            self.settle()
            self._sent(rectangle.upload(self.up, slot.buffer, slot.after), slot, log)
            return self._crew.scan(block)

        pieces = _pieces(block, dtype)
        if not (self._packing and _same_view(self._packing.piece, pieces[0])):
            self.settle()
            self._start_packing(pieces[0], dtype)
        extent, offset = Extent(), 0
        for index in range(1, len(pieces) + 1):
            following = (
                pieces[index] if index < len(pieces) else self._first_of(next_block(), dtype)
            )
            cell, staged, found = self._finish_packing(meter)
            if following is not None:
                self._start_packing(following, dtype)
            after = None if offset else slot.after
            cell.last_use = cl.enqueue_copy(
                self.up, slot.buffer, staged, dst_offset=offset, wait_for=after, is_blocking=False
            )
            self._sent(cell.last_use, slot, log)
            extent, offset = extent | found, offset + staged.nbytes
        return extent

    def settle(self) -> None:
        if packing := self._packing:
            self._packing = None
            packing.errand.finish()

    def _first_of(self, block: np.ndarray | None, dtype: np.dtype) -> np.ndarray | None:
        if block is None or block.dtype != dtype or self.rectangle(block, dtype):
            return None
        return _pieces(block, dtype)[0]

    def _start_packing(self, piece: np.ndarray, dtype: np.dtype) -> None:
        cell, staged = self._up_ring.take(piece.shape, dtype)
        start = time.perf_counter()
        self._packing = _Packing(
            piece, cell, staged, start, self._crew.start_packing(staged, piece)
        )

    def _finish_packing(self, meter: Meter) -> tuple[pinned.Cell, np.ndarray, Extent]:
        assert self._packing
        (_, cell, staged, start, errand), self._packing = self._packing, None
        unattended = errand.done
        extent, seconds = errand.finish(), time.perf_counter() - start
        # Nobody saw when an unattended chunk ended, so it counts for no more than the last did.
        self._pack_seconds = min(seconds, self._pack_seconds or seconds) if unattended else seconds
        meter.spent(PACK, start, start + self._pack_seconds)
        return cell, staged, extent

    def download(
        self, slot: Slot, offset: int, shape: Shape, dtype: np.dtype
    ) -> tuple[np.ndarray, cl.Event]:
        _, staged = self._down_ring.take(shape, dtype)
        event = cl.enqueue_copy(
            self.down,
            staged,
            slot.buffer,
            src_offset=offset,
            wait_for=slot.after,
            is_blocking=False,
        )
        self.down.flush()
        return staged, event

    def release(self, slot: Slot, chunk: np.ndarray) -> None:
        pass

    def rectangle(self, block: np.ndarray, dtype: np.dtype) -> pinned.Rectangle | None:
        return pinned.rectangle(self._context, block, dtype)

    def _sent(self, event: cl.Event, slot: Slot, log: Log) -> None:
        log(Command(UPLOAD, event))
        slot.written(self.up, event)
        self.up.flush()


class MappedLink:
    """For a device that shares the host's memory: blocks are packed straight into its buffers."""

    naps = False
    downloads_at_once = 1

    def __init__(self, context: cl.Context, crew: Crew) -> None:
        self.up, self.down = profiled_queue(context), profiled_queue(context)
        self._crew = crew

    def upload(
        self,
        block: np.ndarray,
        dtype: np.dtype,
        slot: Slot,
        meter: Meter,
        log: Log,
        next_block: Callable[[], np.ndarray | None],
    ) -> Extent:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        mapped, _ = cl.enqueue_map_buffer(
            self.up, slot.buffer, flags, 0, block.shape, dtype, wait_for=slot.after
        )
        start = time.perf_counter()
        extent = self._crew.pack(mapped, block)
        meter.spent(PACK, start)
        meter.bytes_to_device += mapped.nbytes
        event = _unmap(self.up, mapped)
        log(Command(UPLOAD, event))
        slot.written(self.up, event)
        return extent

    def settle(self) -> None:
        pass

    def download(
        self, slot: Slot, offset: int, shape: Shape, dtype: np.dtype
    ) -> tuple[np.ndarray, cl.Event]:
        mapped, event = cl.enqueue_map_buffer(
            *(self.down, slot.buffer, cl.map_flags.READ, offset, shape, dtype),
            wait_for=slot.after,
            is_blocking=False,
        )
        return mapped, event

    def release(self, slot: Slot, chunk: np.ndarray) -> None:
        slot.written(self.down, _unmap(self.down, chunk))

    def rectangle(self, block: np.ndarray, dtype: np.dtype) -> None:
        return None


def _unmap(queue: cl.CommandQueue, mapped: np.ndarray) -> cl.Event:
    mapping: Any = mapped.base
    event = mapping.release(queue)
    queue.flush()
    return event
