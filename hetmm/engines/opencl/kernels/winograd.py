"""The sums of Winograd's recursion on a device, a level at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Layout
from hetmm.engines.opencl.kernels.programs import EntryPoint, load_program
from hetmm.planning.winograd import halved

_ARGUMENTS = (None, None, *[np.uint32] * 5)


class WinogradSums:
    """Built on first use, and for one thread's."""

    def __init__(self, context: cl.Context, real: np.dtype) -> None:
        self._source = context, "winograd.cl", {"REAL_BYTES": real.itemsize}

    @cached_property
    def _expand(self) -> EntryPoint:
        return EntryPoint(
            load_program(*self._source), "expand", (*_ARGUMENTS, np.uint32, np.uint32)
        )

    @cached_property
    def _combine(self) -> EntryPoint:
        return EntryPoint(load_program(*self._source), "combine", (*_ARGUMENTS, np.uint32))

    def expand(
        self,
        queue: cl.CommandQueue,
        blocks: cl.Buffer,
        sums: cl.Buffer,
        layout: Layout,
        of_b: bool,
        after: Sequence[cl.Event],
    ) -> tuple[Layout, cl.Event]:
        """Make the seven operands of each block, which lie as it did."""
        lines, entries = (layout.rows, layout.depth)[:: 1 if layout.rows_first else -1]
        half = halved(lines, 1), halved(entries, 1) * layout.parts
        sizes = layout.count, lines, entries * layout.parts, *half
        # A block of B is held with k last, so it lies by rows of B when it does not lie rows first.
        transposed = layout.rows_first == of_b
        items = layout.count * half[0] * half[1]
        event = self._expand(queue, items, after, blocks, sums, *sizes, of_b, transposed)
        rows, depth = halved(layout.rows, 1), halved(layout.depth, 1)
        return replace(layout, count=7 * layout.count, rows=rows, depth=depth), event

    def combine(
        self,
        queue: cl.CommandQueue,
        products: cl.Buffer,
        tiles: cl.Buffer,
        shape: tuple[int, int, int],
        parts: int,
        after: Sequence[cl.Event],
        *,
        accumulate: bool,
    ) -> cl.Event:
        """Make, or add to, real tiles of `shape`, in which an entry is `parts` × `parts` reals."""
        count, rows, columns = shape
        half = halved(rows, 1) * parts, halved(columns, 1) * parts
        sizes = count, rows * parts, columns * parts, *half
        items = count * half[0] * half[1]
        return self._combine(queue, items, after, products, tiles, *sizes, accumulate)
