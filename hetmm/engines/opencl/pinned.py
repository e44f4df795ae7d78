"""Host memory that a device can read and write directly."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import discovery
from hetmm.host.pinning import allocation_of, remember
from hetmm.profiles.architectures import pinning_of
from hetmm.profiles.kernels import round_up
from hetmm.profiles.schema import Device

PAGE_BYTES = 4096
_LEAST_RING_BYTES = 4 << 20


def allocate(context: cl.Context, size_bytes: int) -> np.ndarray:
    """Pinned bytes. They keep their buffer, queue and context alive, and are freed as usual."""
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size_bytes)
    flags = cl.map_flags.READ | cl.map_flags.WRITE
    memory, _ = cl.enqueue_map_buffer(
        cl.CommandQueue(context), buffer, flags, 0, (size_bytes,), np.uint8
    )
    return np.asarray(memory)


class Ring:
    """Staging memory, freed in the order taken. Pinning is slow, so it grows only as needed."""

    def __init__(self, context: cl.Context, most_bytes: int) -> None:
        self._context, self._most_bytes = context, most_bytes
        self.memory: np.ndarray = np.empty(0, np.uint8)
        self.starts: deque[int] = deque()
        """Of the chunks in use. These and `_end` keep counting past each turn of the ring."""
        self._end = 0

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        """None if there is no room until something is freed."""
        size, capacity = math.prod(shape) * dtype.itemsize, len(self.memory)
        start = round_up(self._end, PAGE_BYTES) if self.starts else 0
        if capacity and start % capacity + size > capacity:
            start += -start % capacity
        if start + size > (self.starts[0] if self.starts else 0) + capacity:
            if capacity >= self._most_bytes and self.starts:
                return None
            wanted = min(max(2 * capacity, 4 * size), self._most_bytes)
            capacity = len(self.at_least(max(wanted, size)))
            self.starts, start = deque([0] * len(self.starts)), 0
        self.starts.append(start)
        self._end = start + size
        return np.ndarray(shape, dtype, self.memory, start % capacity)

    def at_least(self, size_bytes: int) -> np.ndarray:
        """A chunk that is still on its way keeps the old memory alive."""
        if len(self.memory) < size_bytes:
            power_of_two = 1 << (max(size_bytes, _LEAST_RING_BYTES) - 1).bit_length()
            wanted = max(min(power_of_two, self._most_bytes), size_bytes)
            self.memory = allocate(self._context, round_up(wanted, PAGE_BYTES))
        return self.memory

    def free_oldest(self) -> None:
        self.starts.popleft()

    def free_newest(self) -> None:
        self._end = self.starts.pop()


def empty(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """A pinned array that `rectangle` recognises, and any view of it too."""
    try:
        memory = allocate(discovery.context(device), math.prod(shape) * dtype.itemsize)
    except cl.Error:
        return None
    remember(pinning_of(device.platform, device.index), memory)
    return memory.view(dtype).reshape(shape)


@dataclass(frozen=True)
class Rectangle:
    """A block in pinned memory, in the terms of OpenCL's copies."""

    memory: np.ndarray
    """Its bytes, from the first to the last, gaps included."""
    lines: int
    line_bytes: int
    pitch: int

    @property
    def copying(self) -> dict[str, Any]:
        """The arguments of `enqueue_copy` between `memory` and a dense buffer."""
        if self.lines == 1:
            return {"is_blocking": False}
        return {
            "is_blocking": False,
            "buffer_origin": (0, 0),
            "host_origin": (0, 0),
            "region": (self.line_bytes, self.lines),
            "buffer_pitches": (self.line_bytes,),
            "host_pitches": (self.pitch,),
        }


def rectangle(pinning: str, block: np.ndarray, dtype: np.dtype) -> Rectangle | None:
    """The 3-D block as one copy, if it is pinned for such devices and needs no converting."""
    if not (allocation := allocation_of(block)) or allocation.pinning != pinning:
        return None
    if block.dtype != dtype or not block.flags.aligned:
        return None
    lines, line_bytes, pitch = 1, block.nbytes, block.nbytes
    if not block.flags.c_contiguous:
        lines, line_bytes, pitch = block.shape[1], block.shape[2] * block.itemsize, block.strides[1]
        if len(block) > 1 or block.strides[2] != block.itemsize or pitch < line_bytes:
            return None
    start = block.ctypes.data - allocation.start
    span = slice(start, start + (lines - 1) * pitch + line_bytes)
    memory = allocation.memory()
    return None if memory is None else Rectangle(memory[span], lines, line_bytes, pitch)
