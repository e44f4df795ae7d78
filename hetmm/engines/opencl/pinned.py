"""Host memory that a device can read and write directly."""

from __future__ import annotations

import math
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import events

_LEAST_CELL_BYTES = 1 << 20


@dataclass(frozen=True)
class _Allocation:
    context: cl.Context
    memory: weakref.ref[np.ndarray]
    stop: int


_allocations: dict[int, _Allocation] = {}
"""By start address."""


def allocate(context: cl.Context, size_bytes: int) -> np.ndarray:
    """Pinned bytes. They keep their buffer, queue and context alive, and are freed as usual."""
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size_bytes)
    flags = cl.map_flags.READ | cl.map_flags.WRITE
    memory, _ = cl.enqueue_map_buffer(
        cl.CommandQueue(context), buffer, flags, 0, (size_bytes,), np.uint8
    )
    return np.asarray(memory)


@dataclass
class Cell:
    memory: np.ndarray | None = None
    last_use: cl.Event | None = None
    """A transfer that must end before the cell is used again."""


class Ring:
    """Staging memory, used cell after cell. Pinning is slow, so cells grow only as needed."""

    def __init__(self, context: cl.Context, cells: int) -> None:
        self._context, self._cells = context, deque(Cell() for _ in range(cells))

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Cell, np.ndarray]:
        self._cells.rotate()
        cell, size_bytes = self._cells[0], math.prod(shape) * dtype.itemsize
        if cell.last_use:
            events.wait(cell.last_use, nap=True)
            cell.last_use = None
        if cell.memory is None or cell.memory.nbytes < size_bytes:
            self._grow(max(_LEAST_CELL_BYTES, 1 << (size_bytes - 1).bit_length()))
        return cell, np.ndarray(shape, dtype, cell.memory)

    def _grow(self, cell_bytes: int) -> None:
        """A chunk that is still on its way keeps the old memory alive."""
        memory = allocate(self._context, len(self._cells) * cell_bytes)
        for cell, part in zip(self._cells, np.split(memory, len(self._cells)), strict=True):
            cell.memory = part


def empty(context: cl.Context, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A pinned array that `rectangle` recognises, and any view of it too."""
    memory = allocate(context, math.prod(shape) * dtype.itemsize)
    start = memory.ctypes.data
    forget = weakref.ref(memory, lambda _: _allocations.pop(start, None))
    _allocations[start] = _Allocation(context, forget, start + memory.nbytes)
    return memory.view(dtype).reshape(shape)


@dataclass(frozen=True)
class Rectangle:
    """A block in pinned memory, in the terms of OpenCL's copies."""

    memory: np.ndarray
    """Its bytes, from the first to the last, gaps included."""
    lines: int
    line_bytes: int
    pitch: int

    def upload(self, queue: cl.CommandQueue, buffer: cl.Buffer, after: list[cl.Event]) -> cl.Event:
        return cl.enqueue_copy(queue, buffer, self.memory, wait_for=after, **self._geometry)

    def download(self, queue: cl.CommandQueue, buffer: cl.Buffer) -> cl.Event:
        return cl.enqueue_copy(queue, self.memory, buffer, **self._geometry)

    @property
    def _geometry(self) -> dict:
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


def rectangle(context: cl.Context, block: np.ndarray, dtype: np.dtype) -> Rectangle | None:
    """The 3-D block as one copy, if it is pinned for this context and needs no converting."""
    if not _allocations or block.dtype != dtype or not block.flags.aligned:
        return None
    lines, line_bytes, pitch = 1, block.nbytes, block.nbytes
    if not block.flags.c_contiguous:
        lines, line_bytes, pitch = block.shape[1], block.shape[2] * block.itemsize, block.strides[1]
        if len(block) > 1 or block.strides[2] != block.itemsize or pitch < line_bytes:
            return None
    address = block.ctypes.data
    for start, allocation in _allocations.copy().items():
        if start <= address < allocation.stop and allocation.context is context:
            memory = allocation.memory()
            span = slice(address - start, address - start + (lines - 1) * pitch + line_bytes)
            return None if memory is None else Rectangle(memory[span], lines, line_bytes, pitch)
    return None
