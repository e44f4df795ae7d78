"""The kernels that multiply entries as they are, from panels of strips. They need no guard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.base import PREPARE_TYPES, Patch, PatchKernel, prepare_arguments
from hetmm.engines.opencl.kernels.contract import Panel
from hetmm.engines.opencl.kernels.programs import EntryPoint, load_program
from hetmm.host.extent import Extent
from hetmm.planning.formats import STRIP

_ENTRIES_PER_ITEM = 4


class StripKernel(PatchKernel):
    """The multiply kernel in `file`, with the prepare kernel of strips.cl."""

    def __init__(
        self,
        context: cl.Context,
        name: str,
        dtype: np.dtype,
        file: str,
        patch: Patch,
        constants: Mapping[str, int],
    ) -> None:
        constants = {"REAL_BYTES": dtype.itemsize, "STRIP": STRIP, **patch.constants, **constants}
        program = load_program(context, file, constants)
        super().__init__(name, dtype.itemsize, program, patch)
        self._prepare = EntryPoint(program, "prepare", PREPARE_TYPES)

    def represents(self, extent: Extent) -> bool:
        return True

    def multiplies(self, left: Panel, right: Panel) -> bool:
        return True

    def prepare(
        self, queue: cl.CommandQueue, upload: cl.Buffer, panel: Panel, after: Sequence[cl.Event]
    ) -> list[cl.Event]:
        items = self.panel_bytes(panel.layout) // (_ENTRIES_PER_ITEM * self._real_bytes)
        return [self._prepare(queue, items, after, *prepare_arguments(upload, panel))]
