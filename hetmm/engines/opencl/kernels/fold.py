"""The last step of a complex product."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.programs import EntryPoint, load_program


class Fold:
    """Turns the real product of two complex panels into a complex tile. For one thread's use."""

    def __init__(self, context: cl.Context, dtype: np.dtype) -> None:
        """`dtype` is the complex type, or that of its parts."""
        program = load_program(context, "fold.cl", {"REAL_BYTES": np.finfo(dtype).bits // 8})
        self._fold = EntryPoint(program, "fold", (None, None, np.uint64, np.uint32))

    def __call__(
        self,
        queue: cl.CommandQueue,
        real_tile: cl.Buffer,
        complex_tile: cl.Buffer,
        count: int,
        rows: int,
        columns: int,
        after: Sequence[cl.Event],
    ) -> cl.Event:
        """Fill count × rows × columns complex entries from count × 2·rows × 2·columns real ones."""
        entries = count * rows * columns
        return self._fold(queue, entries, after, real_tile, complex_tile, entries, columns)
