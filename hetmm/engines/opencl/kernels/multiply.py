"""The one contract behind which every multiply kernel sits.

A product is computed as ``left · rightᵀ``, so both operands are *blocks* of ``rows × depth``
entries, and X.T @ X uses one block for both. A block arrives on the device as it lay on the host.
`Kernel.prepare` rewrites it as a *panel*: padded with zeros and laid out as the kernel likes.
`Kernel.multiply` turns two panels into a *tile* of C.

Kernels are real. A complex block is a real one of twice the rows: row 2r holds the real parts of
row r, and row 2r + 1 the imaginary parts. An epilogue folds the four real products afterwards.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.parameters import Patch
from hetmm.engines.opencl.kernels.programs import EntryPoint, Launch, load_program
from hetmm.profiles.kernels import NARROW_TYPES, KernelRow

UPLOAD_TYPES = (None, *[np.uint32] * 6, np.uint64, *[np.uint32] * 3, None)
"""UPLOAD_ARGUMENTS in upload.cl, then the panel."""
PRODUCT_TYPES = (None, None, None, np.uint64, *[np.uint32] * 8, None, np.uint32, np.uint32)
"""The two panels, then PRODUCT_ARGUMENTS in patch.cl."""

VERDICTS = 1024
"""Those that a device remembers: far more than the launches that are ever under way."""

Variant = tuple[Patch, Mapping[str, object]]
"""A patch, and the macros that the kernel's files need for it."""


class Layout(NamedTuple):
    """How blocks lie, densely and one after another, in an upload buffer; or how a view does."""

    items: int
    rows: int
    """Real ones: twice those of a complex block."""
    depth: int
    rows_first: bool
    """True: entry (r, l) is at r·depth + l. False: it is at l·rows + r."""
    reals: int = 1
    """In an entry: 2 if it is complex."""
    stored: int = 0
    """From `stored_as`, if entries are narrower than the sums."""
    origin: int = 0
    pitch: int = 0
    paired: bool = False
    signs: int = 0
    """These four describe a view of a matrix that stays on the device. See upload.cl."""

    @property
    def transposed(self) -> Layout:
        """The same bytes, as blocks of the other operand."""
        rows, depth = self.depth * self.reals, self.rows // self.reals
        return self._replace(rows=rows, depth=depth, rows_first=not self.rows_first)


class Panel(NamedTuple):
    """Prepared blocks, one after another."""

    buffer: cl.Buffer
    layout: Layout
    shift: int = 0
    """What the host's guard gave: for floats, the power of two by which they are scaled."""
    start: int = 0
    """The byte of the buffer at which it begins. Only a format that scales rows may leave 0."""


class Target(NamedTuple):
    """Where the product of two panels goes."""

    tile: cl.Buffer
    """Row-major. Nothing beyond it is touched."""
    accumulate: bool = False
    """Add to the tile, and do not store."""
    upper: int = 0
    """Unless it is 0, the columns that the diagonal moves by in each row. Work-groups wholly
    below the diagonal do nothing, and their entries are undefined."""
    scratch: cl.Buffer | None = None
    gate: tuple[cl.Buffer | None, int, bool] = None, 0, False
    """GATE_ARGUMENTS in patch.cl."""
    origin: int = 0
    pitch: int = 0
    """Where a view begins in its buffer, and the distance between its rows. A tile is dense."""


class Kernel:
    """A built kernel for one real type. Its launches are for one thread to enqueue."""

    _prepare_types: tuple[type | None, ...] = ()
    _multiply_types: tuple[type | None, ...] = ()
    """Those of the arguments that the format adds."""

    def __init__(
        self, context: cl.Context, row: KernelRow, real: np.dtype, variants: Sequence[Variant]
    ) -> None:
        self.name, self.guard, self.row, self.real = row.name, row.guard, row, real
        self._compute_units = context.devices[0].max_compute_units
        self._widths = []
        for patch, macros in variants:
            self._program = load_program(context, row.files, macros)
            types = *PRODUCT_TYPES, *self._multiply_types
            self._widths.append((patch, EntryPoint(self._program, "multiply", types, patch.items)))
        self._prepare = EntryPoint(self._program, "prepare", (*UPLOAD_TYPES, *self._prepare_types))

    def panel_bytes(self, layout: Layout) -> int:
        return layout.items * self.row.panel_bytes(self.real.itemsize, layout.rows, layout.depth)

    def prepare(self, upload: cl.Buffer, panel: Panel) -> list[Launch]:
        """Those that, in order, fill `panel.buffer` from `upload`."""
        raise NotImplementedError

    def multiply(self, left: Panel, right: Panel, target: Target) -> list[Launch]:
        """Those that, in order, put ``left · rightᵀ`` in the target.

        A panel of one item is used for every product of the stack.
        """
        return [Launch(*self._product(left, right, target))]

    def widths(self) -> list[Kernel]:
        """A kernel for each patch that this one chooses among."""
        kernels = [copy.copy(self) for _ in self._widths]
        for kernel, width in zip(kernels, self._widths, strict=True):
            kernel._widths = [width]
        return kernels

    def _product(self, left: Panel, right: Panel, target: Target) -> tuple[Any, ...]:
        """The entry point, a work-group's items for each patch, and the common arguments."""
        (lefts, rows, depth, *_), (rights, columns, *_) = left.layout, right.layout
        # A large patch moves fewer bytes for each flop, but on a small tile it leaves units idle.
        # All widths add in the same order, so they give the same bits.
        for patch, entry in reversed(self._widths):  # noqa: B007
            groups = max(lefts, rights) * -(-rows // patch.rows) * -(-columns // patch.columns)
            if 2 * columns > patch.columns and 2 * groups > self._compute_units:
                break
        buffers = left.buffer, right.buffer, target.tile, target.origin, target.pitch or columns
        scalars = target.accumulate, lefts, rights, rows, columns, depth, target.upper
        return entry, groups * patch.items, *buffers, *scalars, *target.gate


@functools.cache
def stored_as(dtype: np.dtype) -> int:
    """The number by which kernels know a narrow type, or 0."""
    return ("", *NARROW_TYPES).index(dtype.name) if dtype.name in NARROW_TYPES else 0


def capability(device: cl.Device) -> int:
    """90 for NVIDIA's sm_90, and so on; 0 for any other vendor."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
