"""The kernels that cut float32 into 16-bit slices for tensor cores, and their guards."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.base import PREPARE_TYPES, Patch, PatchKernel, prepare_arguments
from hetmm.engines.opencl.kernels.contract import Panel
from hetmm.engines.opencl.kernels.programs import EntryPoint, load_program
from hetmm.host.extent import Extent
from hetmm.planning.formats import ROW_MAXIMUM_BYTES, SLAB_DEPTH, SLAB_ROWS, SLICES, round_up

_ITEMS_PER_SLAB = SLAB_ROWS * SLAB_DEPTH // 8
_SCAN_DEPTH = 256
"""The piece of a row that four work-items search for its largest magnitude."""

_ZERO = np.zeros(1, np.float32)

_CEILING = 2.0**127
"""Half of float32's range: room enough for slices that round up, and for the errors of sums."""


def bfloat16_shift(extent: Extent) -> int:
    """The least power of two by which to scale a block so that no slice is subnormal.

    The last slice can be as small as the last bit of the smallest entry.
    """
    if extent.smallest == math.inf:
        return 0
    _, exponent = math.frexp(max(extent.smallest, 2.0**-126))
    last_bit = exponent - 24
    return max(0, -126 - last_bit)


def bfloat16_represents(extent: Extent) -> bool:
    return _shifted_largest(extent) < _CEILING


def bfloat16_multiplies(left: Extent, right: Extent, depth: int) -> bool:
    return _shifted_largest(left) * _shifted_largest(right) * depth < _CEILING


def _shifted_largest(extent: Extent) -> float:
    return extent.largest * 2.0 ** bfloat16_shift(extent)


class _SlabKernel(PatchKernel):
    """The multiply kernel in `file`, with the prepare kernel of slabs.cl."""

    def __init__(
        self,
        context: cl.Context,
        name: str,
        file: str,
        patch: Patch,
        constants: Mapping[str, int],
    ) -> None:
        slabs = {
            "REAL_BYTES": 4,
            "SLICES": SLICES[name],
            "SLAB_ROWS": SLAB_ROWS,
            "SLAB_DEPTH": SLAB_DEPTH,
            "SCAN_DEPTH": _SCAN_DEPTH,
        }
        self._program = load_program(context, file, {**slabs, **patch.constants, **constants})
        super().__init__(name, 4, self._program, patch, extra_types=[np.int32])
        self._prepare = EntryPoint(self._program, "prepare", (*PREPARE_TYPES, np.int32), 256)

    def _slice(
        self,
        queue: cl.CommandQueue,
        upload: cl.Buffer,
        panel: Panel,
        after: Sequence[cl.Event],
        shift: int,
    ) -> cl.Event:
        items = _items(panel, SLAB_DEPTH)
        return self._prepare(queue, items, after, *prepare_arguments(upload, panel), shift)


class Bfloat16Kernel(_SlabKernel):
    """Three exact slices and six products: as accurate as float32 arithmetic."""

    def represents(self, extent: Extent) -> bool:
        return bfloat16_represents(extent)

    def multiplies(self, left: Panel, right: Panel) -> bool:
        return bfloat16_multiplies(left.extent, right.extent, left.layout.depth)

    def prepare(
        self, queue: cl.CommandQueue, upload: cl.Buffer, panel: Panel, after: Sequence[cl.Event]
    ) -> list[cl.Event]:
        return [self._slice(queue, upload, panel, after, bfloat16_shift(panel.extent))]

    def _extra_arguments(self, left: Panel, right: Panel) -> tuple[int, ...]:
        return (bfloat16_shift(left.extent) + bfloat16_shift(right.extent),)


class Float16Kernel(_SlabKernel):
    """Two slices and three products, after each row is scaled on the device to fit float16."""

    def __init__(
        self,
        context: cl.Context,
        name: str,
        file: str,
        patch: Patch,
        constants: Mapping[str, int],
    ) -> None:
        super().__init__(context, name, file, patch, constants)
        self._find_maxima = EntryPoint(self._program, "find_maxima", PREPARE_TYPES, 256)

    def represents(self, extent: Extent) -> bool:
        return math.isfinite(extent.largest)

    def multiplies(self, left: Panel, right: Panel) -> bool:
        """Always: scaled entries are under 2¹⁵, so their sums are far from overflow."""
        return True

    def prepare(
        self, queue: cl.CommandQueue, upload: cl.Buffer, panel: Panel, after: Sequence[cl.Event]
    ) -> list[cl.Event]:
        size = panel.layout.count * round_up(panel.real_rows, SLAB_ROWS) * ROW_MAXIMUM_BYTES
        start = self.panel_bytes(panel.layout) - size
        cleared = cl.enqueue_fill_buffer(queue, panel.buffer, _ZERO, start, size, after)
        items = _items(panel, _SCAN_DEPTH)
        found = self._find_maxima(queue, items, [cleared], *prepare_arguments(upload, panel))
        return [cleared, found, self._slice(queue, upload, panel, [found], shift=0)]

    def _extra_arguments(self, left: Panel, right: Panel) -> tuple[int, ...]:
        return (0,)


def _items(panel: Panel, piece_depth: int) -> int:
    """The work-items that `find_chunk` in slabs.cl deals out."""
    pieces = -(-panel.real_rows // SLAB_ROWS) * -(-panel.layout.depth // piece_depth)
    return panel.layout.count * pieces * _ITEMS_PER_SLAB
