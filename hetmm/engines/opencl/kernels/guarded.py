"""A kernel that scales by rows, with the device's guard and the reserve that takes what it refuses.

Both kernels are launched for every pair of panels, after the guard, and the one that its verdict
goes against does nothing. So the host never waits for a verdict. A panel holds, in this order:

    the reserve's format │ the scales and the kernel's own format │ the witness
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.formats import chunk_items
from hetmm.engines.opencl.kernels.multiply import VERDICTS, Kernel, Panel, Target, Variant
from hetmm.engines.opencl.kernels.programs import Launch
from hetmm.profiles.kernels import KERNELS

GUARD_FILES = ("mma_i8.cl", "guard.cl")

_WITNESS_MEAN = 64  # as in scales.cl
_MORE_THAN_ONE_TERM = 127**2 + 1  # so that the identity, which must be exact, is refused


class Guarded(Kernel):
    """Its own program is the guard's."""

    _prepare_types = np.uint64, np.uint64, np.uint32
    _multiply_types = *[np.uint64] * 4, np.uint32, np.float32

    def __init__(
        self, context: cl.Context, kernel: Kernel, reserve: Kernel, variants: Sequence[Variant]
    ) -> None:
        super().__init__(context, replace(kernel.row, files=GUARD_FILES), kernel.real, variants)
        assert kernel.row.witness
        self._kernel, self.reserve, self._witness = kernel, reserve, kernel.row.witness
        flags = cl.mem_flags.COPY_HOST_PTR
        self._verdicts = cl.Buffer(context, flags, hostbuf=np.zeros(VERDICTS + 1, np.uint32))
        self._stamps, self._refused = itertools.count(), np.zeros(1, np.uint32)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        (own, witness), layout = self._parts(panel), panel.layout
        width = self._witness.width(layout.depth)
        arguments = upload, *layout, panel.buffer, own.start, witness, width
        return [
            *self._kernel.prepare(upload, own),
            Launch(self._prepare, chunk_items(layout, width, 16), *arguments),
            *self.reserve.prepare(upload, panel),
        ]

    def multiply(self, left: Panel, right: Panel, target: Target) -> list[Launch]:
        (own_left, left_witness), (own_right, right_witness) = map(self._parts, (left, right))
        stamp, depth = next(self._stamps) % (2**32 - 1) + 1, left.layout.depth
        passed, refused = (target._replace(gate=(self._verdicts, stamp, x)) for x in (False, True))
        least = max(_MORE_THAN_ONE_TERM, self._witness.least_overlap * _WITNESS_MEAN**2 * depth)
        starts = own_left.start, own_right.start, left_witness, right_witness
        return [
            Launch(*self._product(left, right, passed), *starts, self._witness.width(depth), least),
            *self._kernel.multiply(own_left, own_right, passed),
            *self.reserve.multiply(left, right, refused),
        ]

    def refusals(self, queue: cl.CommandQueue) -> int:
        """The pairs that went to the reserve since this was last asked. Nothing may be running."""
        before = int(self._refused[0])
        cl.enqueue_copy(queue, self._refused, self._verdicts, src_offset=4 * VERDICTS)
        return (int(self._refused[0]) - before) % 2**32

    def with_reserve(self, reserve: Kernel) -> Guarded:
        """The same, with the reserve's fallback in its place. The two share their refusals."""
        kernel = copy.copy(self)
        kernel.reserve = reserve
        return kernel

    def widths(self) -> list[Kernel]:
        kernels = []
        for width in self._kernel.widths():
            kernels.append(kernel := copy.copy(self))
            kernel._kernel = width
        return list(kernels)

    def _parts(self, panel: Panel) -> tuple[Panel, int]:
        """The kernel's own panel, and the byte at which the witness begins."""
        buffer, layout, *_ = panel
        sizes = self.real.itemsize, layout.rows, layout.depth
        start = layout.items * KERNELS[self._witness.reserve].format.panel_bytes(*sizes)
        end = start + layout.items * self.row.format.panel_bytes(*sizes)
        return Panel(buffer, layout, 0, start), end
