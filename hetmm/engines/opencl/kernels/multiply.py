"""The one contract behind which every multiply kernel sits, and a class for each format of panel.

A product is computed as ``left · rightᵀ``, so both operands are *blocks* of ``rows × depth``
entries, and X.T @ X uses one block for both. A block arrives on the device as it lay on the host.
`Kernel.prepare` rewrites it as a *panel*: padded with zeros and laid out as the kernel likes.
`Kernel.multiply` turns two panels into a *tile* of C.

Kernels are real. A complex block is a real one of twice the rows: row 2r holds the real parts of
row r, and row 2r + 1 the imaginary parts. An epilogue folds the four real products afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.parameters import Parameters, Patch, choose_parameters
from hetmm.engines.opencl.kernels.programs import EntryPoint, Launch, load_program
from hetmm.profiles.kernels import (
    KERNELS,
    PORTABLE,
    SLAB_DEPTH,
    SLAB_ROWS,
    STRIP,
    KernelRow,
    candidates,
    round_up,
)

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
"""What one work-group may have, by compute capability, which no OpenCL query tells."""
_LEAST_SHARED_KIB = 99

_PREPARE_TYPES = (None, *[np.uint32] * 5, None)
"""UPLOAD_ARGUMENTS in upload.cl, then the panel."""
_MULTIPLY_TYPES = (None, None, None, *[np.uint32] * 7)
"""The two panels, then PRODUCT_ARGUMENTS in tile.cl."""

_SCAN_DEPTH = 256  # the piece of a row that four work-items search for its largest magnitude

Variant = tuple[Patch, Mapping[str, int]]
"""A patch, and the macros that the kernel's file needs for it."""


class Layout(NamedTuple):
    """How blocks lie, densely and one after another, in an upload buffer."""

    items: int
    rows: int
    """Real ones: twice those of a complex block."""
    depth: int
    rows_first: bool
    """True: entry (r, l) is at r·depth + l. False: it is at l·rows + r."""
    reals: int = 1
    """In an entry: 2 if it is complex."""


class Panel(NamedTuple):
    """Prepared blocks, one after another."""

    buffer: cl.Buffer
    layout: Layout
    shift: int = 0
    """The power of two by which the guard has them scaled."""


class Kernel:
    """A built kernel for one real type. Its launches are for one thread to enqueue."""

    _shift_types: tuple[type, ...] = ()

    def __init__(
        self, context: cl.Context, row: KernelRow, real: np.dtype, variants: Sequence[Variant]
    ) -> None:
        self.name, self.guard = row.name, row.guard
        self._format, self._real_bytes = row.format, real.itemsize
        self._compute_units = context.devices[0].max_compute_units
        self._widths = []
        for patch, macros in variants:
            self._program = load_program(context, row.file, macros)
            types = *_MULTIPLY_TYPES, *self._shift_types
            self._widths.append((patch, EntryPoint(self._program, "multiply", types, patch.items)))
        self._prepare = EntryPoint(self._program, "prepare", (*_PREPARE_TYPES, *self._shift_types))

    def panel_bytes(self, layout: Layout) -> int:
        return layout.items * self._format.panel_bytes(self._real_bytes, layout.rows, layout.depth)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        """Those that, in order, fill `panel.buffer` from `upload`."""
        raise NotImplementedError

    def multiply(
        self, left: Panel, right: Panel, tile: cl.Buffer, *, accumulate: bool, upper: bool
    ) -> Launch:
        """Stores ``left · rightᵀ`` in `tile`, or with `accumulate` adds it.

        The tile is dense and row-major, and nothing beyond it is touched. A panel of one item is
        used for every product of the stack. With `upper`, work-groups wholly below the diagonal do
        nothing, and their entries are undefined.
        """
        (lefts, rows, depth, *_), (rights, columns, *_) = left.layout, right.layout
        # A wide patch moves fewer bytes for each flop, but on a small tile it leaves units idle.
        # All widths add in the same order, so they give the same bits.
        for patch, entry in self._widths:  # noqa: B007
            groups = max(lefts, rights) * -(-rows // patch.rows) * -(-columns // patch.columns)
            if columns <= patch.columns or groups <= self._compute_units:
                break
        buffers = left.buffer, right.buffer, tile
        scalars = lefts, rights, rows, columns, depth, accumulate, upper
        shift = (left.shift + right.shift,) if self._shift_types else ()
        return Launch(entry, groups * patch.items, *buffers, *scalars, *shift)

    def widths(self) -> list[Kernel]:
        """A kernel for each patch that this one chooses among."""
        kernels = [copy.copy(self) for _ in self._widths]
        for kernel, width in zip(kernels, self._widths, strict=True):
            kernel._widths = [width]
        return kernels


class _Strips(Kernel):
    """strips.cl: entries as they are."""

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        items = self.panel_bytes(panel.layout) // self._real_bytes // 4
        return [Launch(self._prepare, items, upload, *panel.layout, panel.buffer)]


class _Slabs(Kernel):
    """slabs.cl: float32 cut into 16-bit slices."""

    _shift_types = (np.int32,)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        buffer, layout, shift = panel
        items = _slab_items(layout, SLAB_DEPTH)
        return [Launch(self._prepare, items, upload, *layout, buffer, shift)]


class _ScaledSlabs(_Slabs):
    """Slabs whose rows are first scaled, on the device, to fit float16."""

    def __init__(
        self, context: cl.Context, row: KernelRow, real: np.dtype, variants: Sequence[Variant]
    ) -> None:
        super().__init__(context, row, real, variants)
        self._clear_maxima = EntryPoint(self._program, "clear_maxima", _PREPARE_TYPES, SLAB_ROWS)
        self._find_maxima = EntryPoint(self._program, "find_maxima", _PREPARE_TYPES)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        buffer, layout, _ = panel
        rows = layout.items * round_up(layout.rows, SLAB_ROWS)
        return [
            Launch(self._clear_maxima, rows, upload, *layout, buffer),
            Launch(self._find_maxima, _slab_items(layout, _SCAN_DEPTH), upload, *layout, buffer),
            *super().prepare(upload, panel),
        ]


_FORMATS = {"strips": _Strips, "slabs": _Slabs, "scaled slabs": _ScaledSlabs}


def build(
    context: cl.Context, name: str, real: np.dtype, parameters: Mapping[str, int] | None = None
) -> Kernel:
    """Only the first call for a context compiles. `parameters` tune the portable kernel."""
    device = context.devices[0]
    if name not in (known := candidates(capability(device), real.name, "high")):
        raise ValueError(f"{device.name} has no {real} kernel {name!r}; it has {list(known)}")
    row = KERNELS[name]
    if name == PORTABLE:
        variants = [portable_variant(real, choose_parameters(device, real, parameters))]
    else:
        variants = tensor_variants(row, real, capability(device))
    return _FORMATS[row.format.name](context, row, real, variants)


def capability(device: cl.Device) -> int:
    """90 for NVIDIA's sm_90, and so on; 0 for any other vendor."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv


def portable_variant(real: np.dtype, shape: Parameters) -> Variant:
    return _variant(KERNELS[PORTABLE], real, shape.patch, shape.macros)


def tensor_variants(row: KernelRow, real: np.dtype, capability: int) -> list[Variant]:
    """Each has as many stages as shared memory holds. One holds a step of both operands."""
    available = 1024 * _SHARED_KIB.get(capability, _LEAST_SHARED_KIB) - row.spare_shared_bytes
    variants = []
    for columns in row.patch_columns:
        patch = Patch(rows=128, columns=columns, items=256)
        line_bytes = row.format.depth * row.format.entry_bytes(real.itemsize)
        stage_bytes = (patch.rows + patch.columns) * line_bytes
        stages = min(row.most_stages, available // stage_bytes)
        shared_bytes = stages * stage_bytes + row.spare_shared_bytes
        macros = {"CAPABILITY": capability, "STAGES": stages, "SHARED_BYTES": shared_bytes}
        variants.append(_variant(row, real, patch, macros))
    return variants


def _variant(row: KernelRow, real: np.dtype, patch: Patch, own: Mapping[str, int]) -> Variant:
    macros = {"REAL_BYTES": real.itemsize, "STRIP": STRIP, "SLICES": row.format.slices}
    macros |= {"SLAB_ROWS": SLAB_ROWS, "SLAB_DEPTH": SLAB_DEPTH, "SCAN_DEPTH": _SCAN_DEPTH}
    macros |= {"PATCH_ROWS": patch.rows, "PATCH_COLUMNS": patch.columns, "GROUP_SIZE": patch.items}
    return patch, {**macros, **own}


def _slab_items(layout: Layout, piece_depth: int) -> int:
    """The work-items that `find_chunk` in slabs.cl deals out."""
    pieces = -(-layout.rows // SLAB_ROWS) * -(-layout.depth // piece_depth)
    return layout.items * pieces * SLAB_ROWS * SLAB_DEPTH // 8
