"""What all multiply kernels share on the host: their argument lists and their grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Layout, Panel
from hetmm.engines.opencl.kernels.programs import EntryPoint
from hetmm.planning import formats

PREPARE_TYPES = (None, *[np.uint32] * 5, None)
"""UPLOAD_ARGUMENTS in upload.cl, then the panel."""

MULTIPLY_TYPES = (None, None, None, *[np.uint32] * 7)
"""The two panels, then PRODUCT_ARGUMENTS in tile.cl."""


@dataclass(frozen=True)
class Patch:
    """The part of a tile that one work-group computes, and the work-items that it takes."""

    rows: int
    columns: int
    group_size: int

    @property
    def constants(self) -> dict[str, int]:
        return {
            "PATCH_ROWS": self.rows,
            "PATCH_COLUMNS": self.columns,
            "GROUP_SIZE": self.group_size,
        }

    def groups(self, left: Panel, right: Panel) -> int:
        """The work-groups that the product of two panels takes."""
        down, across = -(-left.real_rows // self.rows), -(-right.real_rows // self.columns)
        return max(left.layout.count, right.layout.count) * down * across


class PatchKernel:
    """A kernel whose ``multiply`` gives each patch of the tile to one work-group."""

    def __init__(
        self,
        name: str,
        real_bytes: int,
        program: cl.Program,
        patch: Patch,
        extra_types: Sequence[type] = (),
    ) -> None:
        self.name = name
        self._real_bytes = real_bytes
        self.patch = patch
        types = (*MULTIPLY_TYPES, *extra_types)
        self._multiply = EntryPoint(program, "multiply", types, patch.group_size)

    def panel_bytes(self, layout: Layout) -> int:
        rows = layout.rows * layout.parts
        return layout.count * formats.panel_bytes(self.name, self._real_bytes, rows, layout.depth)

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
        counts = left.layout.count, right.layout.count
        shape = left.real_rows, right.real_rows, left.layout.depth
        arguments = left.buffer, right.buffer, tile, *counts, *shape, accumulate, upper
        items = self.patch.groups(left, right) * self.patch.group_size
        return self._multiply(queue, items, after, *arguments, *self._extra_arguments(left, right))

    def _extra_arguments(self, left: Panel, right: Panel) -> tuple[float, ...]:
        """Values for the `extra_types`."""
        return ()


def prepare_arguments(upload: cl.Buffer, panel: Panel) -> tuple[cl.Buffer | int, ...]:
    """Values for `PREPARE_TYPES`."""
    layout = panel.layout
    shape = layout.count, panel.real_rows, layout.depth
    return upload, *shape, layout.rows_first, layout.parts, panel.buffer
