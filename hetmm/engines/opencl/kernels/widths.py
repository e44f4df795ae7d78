"""One kernel in two widths of patch, chosen launch by launch."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Kernel, Panel
from hetmm.engines.opencl.kernels.slabs import Bfloat16Kernel, Float16Kernel


class TwoWidths:
    """A wide patch moves fewer bytes for each flop, but on a small tile it leaves units idle.

    Both widths read the same panels and add in the same order, so they give the same bits.
    """

    def __init__(
        self, narrow: Bfloat16Kernel | Float16Kernel, wide: Kernel, compute_units: int
    ) -> None:
        self.narrow, self.wide = narrow, wide
        self._compute_units = compute_units
        self.name = narrow.name
        self.panel_bytes = narrow.panel_bytes
        self.represents = narrow.represents
        self.multiplies = narrow.multiplies
        self.prepare = narrow.prepare

    def multiply(
        self,
        queue: cl.CommandQueue,
        left: Panel,
        right: Panel,
        tile: cl.Buffer,
        after: Sequence[cl.Event],
        *,
        accumulate: bool,
        upper: bool,
    ) -> cl.Event:
        patch = self.narrow.patch
        small = right.real_rows <= patch.columns or patch.groups(left, right) <= self._compute_units
        kernel = self.narrow if small else self.wide
        return kernel.multiply(queue, left, right, tile, after, accumulate=accumulate, upper=upper)


def variants(kernel: Kernel) -> tuple[Kernel, ...]:
    """Every kernel that a launch of `kernel` might run."""
    return (kernel.narrow, kernel.wide) if isinstance(kernel, TwoWidths) else (kernel,)
