"""The two ways across: through rings of pinned chunks, or by mapping memory that is shared.

The feeder's thread uploads and the drain's downloads. Arrays are 3-D: planes, lines, entries.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from hetmm.engines.meter import PACK, UPLOAD, Meter
from hetmm.engines.opencl import events, pinned
from hetmm.engines.opencl.events import Command
from hetmm.engines.opencl.memory import Slot
from hetmm.host.crew import Crew
from hetmm.host.extent import Extent

# Each chunk costs the host about 0.1 ms besides its copying, and pinning costs 0.4 s a GiB.
CHUNK_BYTES = 32 << 20
_UPLOAD_CHUNKS = 3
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
        self, block: np.ndarray, dtype: np.dtype, slot: Slot, meter: Meter, log: Log
    ) -> Extent:
        """Start copying the block, densely and as `dtype`, into the slot."""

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


class StagedLink:
    """For a device with its own memory. Copies from pageable memory are several times slower."""

    naps = True
    downloads_at_once = _DOWNLOAD_CHUNKS

    def __init__(self, context: cl.Context, crew: Crew) -> None:
        self.up, self.down = profiled_queue(context), profiled_queue(context)
        self._context, self._crew = context, crew
        count = _UPLOAD_CHUNKS + _DOWNLOAD_CHUNKS
        ring = np.split(pinned.allocate(context, count * CHUNK_BYTES), count)
        self._up_ring: deque[tuple[np.ndarray, cl.Event | None]] = deque(
            (chunk, None) for chunk in ring[:_UPLOAD_CHUNKS]
        )
        self._down_ring = deque(ring[_UPLOAD_CHUNKS:])

    def upload(
        self, block: np.ndarray, dtype: np.dtype, slot: Slot, meter: Meter, log: Log
    ) -> Extent:
        meter.bytes_to_device += block.size * dtype.itemsize
        if rectangle := self.rectangle(block, dtype):
            self._sent(rectangle.upload(self.up, slot.buffer, slot.after), slot, log)
            return self._crew.scan(block)
        extent = Extent()
        for first_line, shape in chunks(block.shape, dtype.itemsize):
            plane, line = divmod(first_line, block.shape[1])
            memory, last_use = self._up_ring[0]
            if last_use:
                events.wait(last_use, self.naps)
            staged, start = np.ndarray(shape, dtype, memory), time.perf_counter()
            extent |= self._crew.pack(
                staged, block[plane : plane + shape[0], line : line + shape[1]]
            )
            meter.spent(PACK, start)
            event = cl.enqueue_copy(
                self.up,
                slot.buffer,
                staged,
                dst_offset=first_line * shape[2] * dtype.itemsize,
                wait_for=slot.after if first_line == 0 else None,
                is_blocking=False,
            )
            self._up_ring[0] = memory, event
            self._up_ring.rotate(-1)
            self._sent(event, slot, log)
        return extent

    def download(
        self, slot: Slot, offset: int, shape: Shape, dtype: np.dtype
    ) -> tuple[np.ndarray, cl.Event]:
        staged = np.ndarray(shape, dtype, self._down_ring[0])
        self._down_ring.rotate(-1)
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
        self, block: np.ndarray, dtype: np.dtype, slot: Slot, meter: Meter, log: Log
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
