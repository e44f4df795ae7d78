"""A class for each format of panel: the launches that write it, and those that multiply it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.multiply import (
    PRODUCT_TYPES,
    UPLOAD_TYPES,
    Kernel,
    Layout,
    Panel,
    Target,
    Variant,
)
from hetmm.engines.opencl.kernels.programs import EntryPoint, Launch
from hetmm.profiles.kernels import MODULI, SHEET_ROWS, KernelRow, round_up

_SURVEY_LANES, _SURVEY_GROUP = 32, 256  # work-items for a row, and in a group, in scales.cl
_QUADS = 32  # that each work-item of an int8 kernel sums


def chunk_items(layout: Layout, depth: int, chunk_depth: int) -> int:
    """The work-items that `find_chunk` in sheets.cl deals out, for a padded `depth`."""
    return layout.items * round_up(layout.rows, SHEET_ROWS) * depth // chunk_depth


class _Strips(Kernel):
    """strips.cl: entries as they are."""

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        items = self.panel_bytes(panel.layout) // self.real.itemsize // 4
        return [Launch(self._prepare, items, upload, *panel.layout, panel.buffer)]


class _Sheets(Kernel):
    """The formats that are made of sheets. Those that scale each row survey the block first."""

    _chunk_depth = 16

    def __init__(
        self, context: cl.Context, row: KernelRow, real: np.dtype, variants: Sequence[Variant]
    ) -> None:
        super().__init__(context, row, real, variants)
        if row.format.row_bytes:
            types = *UPLOAD_TYPES, np.uint64
            self._survey = EntryPoint(self._program, "survey", types, _SURVEY_GROUP)

    def _launches(self, upload: cl.Buffer, panel: Panel, *own: int) -> list[Launch]:
        layout, given = panel.layout, (upload, *panel.layout, panel.buffer)
        depth = round_up(layout.depth, self.row.format.depth)
        write = Launch(self._prepare, chunk_items(layout, depth, self._chunk_depth), *given, *own)
        if not self.row.format.row_bytes:
            return [write]
        items = chunk_items(layout, _SURVEY_LANES, 1)
        return [Launch(self._survey, items, *given, panel.start), write]


class _Slabs(_Sheets):
    """slabs.cl: floats cut into 16-bit slices."""

    _chunk_depth = 8
    _prepare_types, _multiply_types = (np.uint64, np.int32), (np.uint64, np.uint64, np.int32)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        return self._launches(upload, panel, panel.start, panel.shift)

    def multiply(self, left: Panel, right: Panel, target: Target) -> list[Launch]:
        product = self._product(left, right, target)
        return [Launch(*product, left.start, right.start, left.shift + right.shift)]


class _Residues(_Sheets):
    """residues.cl: float64 as its residues, which are multiplied apart and then put together."""

    _prepare_types, _multiply_types = (np.uint64,), (np.uint64, np.uint64, None)

    def __init__(
        self, context: cl.Context, row: KernelRow, real: np.dtype, variants: Sequence[Variant]
    ) -> None:
        super().__init__(context, row, real, variants)
        types = *PRODUCT_TYPES, *self._multiply_types
        self._rebuild = EntryPoint(self._program, "rebuild", types)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        return self._launches(upload, panel, panel.start)

    def multiply(self, left: Panel, right: Panel, target: Target) -> list[Launch]:
        entry, items, *arguments = self._product(left, right, target)
        arguments += left.start, right.start, target.scratch
        return [
            Launch(entry, items * len(MODULI), *arguments),
            Launch(self._rebuild, items * _QUADS, *arguments),
        ]


class _Digits(_Sheets):
    """digits.cl: integers as signed bytes. A panel's `shift` is how many they need."""

    _prepare_types, _multiply_types = (np.uint32,), (np.uint32,) * 3

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        return self._launches(upload, panel, self._digits(panel))

    def multiply(self, left: Panel, right: Panel, target: Target) -> list[Launch]:
        """One launch for each weight of product that does not wrap away."""
        lefts, rights, launches = self._digits(left), self._digits(right), []
        for order in range(min(lefts + rights - 1, self.real.itemsize)):
            first = max(0, order - rights + 1)
            pairs = min(order + 1, lefts) - first
            launches.append(Launch(*self._product(left, right, target), order, first, pairs))
            target = target._replace(accumulate=True)
        return launches

    def _digits(self, panel: Panel) -> int:
        return min(panel.shift, self.real.itemsize)


FORMATS: dict[str, type[Kernel]] = {
    "strips": _Strips,
    "slabs": _Slabs,
    "residues": _Residues,
    "digits": _Digits,
}
