"""The passes around a multiply: the sums before a level of Winograd's recursion, and epilogues.

To add an epilogue, list it and its buffer in the planner's `footprint`, and add its method here.
"""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.multiply import Layout, stored_as
from hetmm.engines.opencl.kernels.programs import EntryPoint, Launch, load_program
from hetmm.planning.winograd import halved

_WINOGRAD_TYPES = (None, None, *[np.uint32] * 6)


class Passes:
    """Those that products of one type need. Each kind of `Epilogue` is a method of that name.

    An epilogue makes, or with `add` adds to, tiles of `shape`: items, rows and columns of entries.
    """

    def __init__(
        self, context: cl.Context, real: np.dtype, result: np.dtype, winograd: bool = False
    ) -> None:
        """For sums of type `real`, which are downloaded as `result`."""
        self._reals = 2 if result.kind == "c" else 1
        macros = {"REAL_BYTES": real.itemsize, "WHOLE": int(real.kind == "i")}
        if result.itemsize < real.itemsize:
            program, self._stored = load_program(context, ["narrow.cl"], macros), stored_as(result)
            self._narrow = EntryPoint(program, "narrow", (None, None, np.uint64, np.uint32))
        if self._reals > 1:
            program = load_program(context, ["fold.cl"], macros)
            self._fold = EntryPoint(program, "fold", (None, None, np.uint64, np.uint32))
        if winograd:
            program = load_program(context, ["winograd.cl"], macros)
            self._expand = EntryPoint(program, "expand", (*_WINOGRAD_TYPES, np.uint32))
            self._combine = EntryPoint(program, "combine", _WINOGRAD_TYPES)

    def expand(
        self, blocks: cl.Buffer, operands: cl.Buffer, layout: Layout, of_b: bool
    ) -> tuple[Layout, Launch]:
        """Make the seven operands of each block, which lie as it did."""
        rows, reals = layout.rows // self._reals, self._reals
        lines, entries = (rows, layout.depth)[:: 1 if layout.rows_first else -1]
        half = halved(lines, 1), halved(entries, 1) * reals
        sizes = layout.items, lines, entries * reals, *half
        # A block of B is held with k last, so it lies by rows of B when it does not lie rows first.
        transposed = layout.rows_first == of_b
        items = layout.items * half[0] * half[1]
        launch = Launch(self._expand, items, blocks, operands, *sizes, of_b, transposed)
        rows, depth = halved(rows, 1) * reals, halved(layout.depth, 1)
        return layout._replace(items=7 * layout.items, rows=rows, depth=depth), launch

    def combine(
        self, products: cl.Buffer, tiles: cl.Buffer, shape: tuple[int, int, int], add: bool
    ) -> Launch:
        """From Winograd's seven products. A complex entry is still 2 × 2 reals."""
        (count, rows, columns), reals = shape, self._reals
        half = halved(rows, 1) * reals, halved(columns, 1) * reals
        sizes = count, rows * reals, columns * reals, *half
        return Launch(self._combine, count * half[0] * half[1], products, tiles, *sizes, add)

    def fold(
        self, products: cl.Buffer, tiles: cl.Buffer, shape: tuple[int, int, int], add: bool
    ) -> Launch:
        """From the four real products of each complex entry. No step sums into its target."""
        entries = shape[0] * shape[1] * shape[2]
        return Launch(self._fold, entries, products, tiles, entries, shape[2])

    def narrow(
        self, sums: cl.Buffer, tiles: cl.Buffer, shape: tuple[int, int, int], add: bool
    ) -> Launch:
        """Round or wrap the sums. No step sums into its target."""
        entries = shape[0] * shape[1] * shape[2]
        return Launch(self._narrow, entries, sums, tiles, entries, self._stored)
