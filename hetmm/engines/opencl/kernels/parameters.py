"""The portable kernel's tuning parameters: what they mean, which are valid, and which to try."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.profiles.architectures import identify
from hetmm.profiles.kernels import STRIP

_MOST_SUMS_PER_ITEM = 512

# A GPU's shapes, as (group_rows, group_columns, item_rows, item_columns, depth_step), by the bytes
# of a real number. Each list is best first, and ends in a group of 64 items with few registers.
# Only NVIDIA's were timed, on an H200. The others keep many sums for each item, yet
# spill no register, which `python -m experiments.spills` checks with the vendors' compilers.
_Shapes = Mapping[int, Sequence[tuple[int, int, int, int, int]]]
_ANY_GPU: _Shapes = {
    4: [(16, 16, 8, 4, 16), (16, 16, 4, 4, 16), (8, 8, 4, 4, 8)],
    8: [(16, 16, 4, 4, 8), (16, 16, 2, 2, 16), (8, 8, 2, 2, 8)],
}
_WIDE_FLOAT32: _Shapes = {4: [(16, 16, 8, 8, 8), *_ANY_GPU[4]], 8: _ANY_GPU[8]}
_WIDE_FLOAT64: _Shapes = {4: _ANY_GPU[4], 8: [(16, 16, 8, 4, 8), *_ANY_GPU[8]]}
_GPU_SHAPES: Mapping[tuple[str, str], _Shapes] = {
    ("NVIDIA", ""): {
        4: [(16, 8, 8, 8, 16), (16, 16, 8, 4, 16), (8, 8, 4, 4, 8)],
        8: [(16, 8, 8, 8, 8), (16, 16, 4, 4, 8), (8, 8, 4, 4, 8)],
    },
    ("AMD", "RDNA"): _WIDE_FLOAT32,
    ("AMD", "CDNA2"): _WIDE_FLOAT64,
    ("AMD", "CDNA3"): _WIDE_FLOAT64,
    ("AMD", "CDNA4"): _WIDE_FLOAT64,
    ("Intel", "Xe2"): _WIDE_FLOAT32,
    # Its compiler puts 32 items in a thread, which leaves each half the registers.
    ("Intel", "Xe-HPC"): {4: _ANY_GPU[4][1:], 8: _ANY_GPU[8][1:]},
}


class Patch(NamedTuple):
    """The part of a tile that one work-group computes, and the work-items that it takes."""

    rows: int
    columns: int
    items: int


@dataclass(frozen=True)
class Parameters:
    """The shape of the portable kernel; portable.cl has the diagram. Sizes are powers of two."""

    group_rows: int
    group_columns: int
    """Work-items down and across a work-group."""
    item_rows: int
    item_columns: int
    """The sums that a work-item keeps in registers."""
    vector_width: int
    depth_step: int
    """Terms of the inner dimension in one turn of the main loop."""
    local_memory: int
    """1 if operands pass through local memory, 0 if they are read directly."""

    @property
    def patch(self) -> Patch:
        return Patch(
            rows=self.group_rows * self.item_rows,
            columns=self.group_columns * self.item_columns,
            items=self.group_rows * self.group_columns,
        )

    @property
    def macros(self) -> dict[str, int]:
        macros = {name.upper(): int(value) for name, value in asdict(self).items()}
        macros["WIDTH"] = macros.pop("VECTOR_WIDTH")
        return macros

    def flaw(self, device: cl.Device, dtype: np.dtype) -> str | None:
        """Why the kernel cannot have this shape on this device, if it cannot."""
        return next(self._flaws(device, dtype), None)

    def _flaws(self, device: cl.Device, dtype: np.dtype) -> Iterator[str]:
        for name, value in asdict(self).items():
            if name != "local_memory" and not _is_power_of_two(value):
                yield f"{name} must be a power of two"
        if self.local_memory not in (0, 1):
            yield "local_memory must be 0 or 1"
        if max(self.item_rows, self.vector_width, self.depth_step) > STRIP:
            yield f"item_rows, vector_width and depth_step must be at most {STRIP}"
        if self.item_columns < self.vector_width:
            yield "item_columns must be at least vector_width"
        if self.item_rows * self.item_columns > _MOST_SUMS_PER_ITEM:
            yield f"item_rows × item_columns must be at most {_MOST_SUMS_PER_ITEM}"

        patch = self.patch
        if min(patch.rows, patch.columns) < 2:
            yield "a work-group must compute at least two rows and two columns"
        if patch.items > min(device.max_work_group_size, device.max_work_item_sizes[0]):
            yield f"the device has no work-groups of {patch.items} items"
        if not self.local_memory:
            return
        if self.item_rows < self.vector_width:
            yield "with local_memory, item_rows must be at least vector_width"
        copied = patch.items * self.vector_width
        sides = patch.rows, patch.columns
        if not max(sides) <= copied <= min(sides) * self.depth_step:
            yield "with one vector an item, a group must copy from one line to depth_step lines"
        local_bytes = 2 * self.depth_step * (patch.rows + patch.columns) * dtype.itemsize
        if local_bytes > device.local_mem_size:
            yield f"the device does not have {local_bytes} bytes of local memory"


_ONE_ITEM = Parameters(1, 1, 4, 4, vector_width=4, depth_step=1, local_memory=0)
"""Any device can launch it."""


def candidate_shapes(device: cl.Device, dtype: np.dtype) -> list[dict[str, int]]:
    """At most five parameter sets that fit the device: its default, then ones that ask less.

    A compiled kernel may allow smaller groups than its device does. So the last has groups of one
    item and no local memory; it is there to fall back on, and is not worth timing.
    """
    return [asdict(parameters) for parameters in _candidates(device, np.dtype(dtype))]


def gpu_defaults(vendor: str, name: str, dtype: np.dtype) -> list[Parameters]:
    """The shapes of a GPU's architecture, or else of its vendor, or else of any GPU."""
    maker, architecture = identify(vendor, name)
    shapes = _GPU_SHAPES.get((maker, architecture)) or _GPU_SHAPES.get((maker, ""), _ANY_GPU)
    width = 16 // dtype.itemsize
    return [
        Parameters(group_rows, group_columns, item_rows, item_columns, width, depth_step, 1)
        for group_rows, group_columns, item_rows, item_columns, depth_step in shapes[dtype.itemsize]
    ]


def choose_parameters(
    device: cl.Device, dtype: np.dtype, given: Mapping[str, int] | None
) -> Parameters:
    """The device's default parameters, overridden by those `given`, and checked."""
    known = [field.name for field in fields(Parameters)]
    given = given or {}
    if unknown := sorted(set(given) - set(known)):
        raise ValueError(f"the portable kernel has no parameters {unknown}; it has {known}")
    parameters = replace(_candidates(device, dtype)[0], **given)
    if flaw := parameters.flaw(device, dtype):
        raise ValueError(f"the portable kernel cannot use {parameters} on {device.name}: {flaw}")
    return parameters


def portable_search_space(device: cl.Device, dtype: np.dtype) -> list[dict[str, int]]:
    """Parameter sets that fit the device and are worth timing, the default first."""
    dtype = np.dtype(dtype)
    default, *smaller = _candidates(device, dtype)
    others = _cpu_shapes(device, dtype) if _is_cpu(device) else _gpu_shapes(dtype)
    shapes = _fitting([default, *others, *smaller[:-1]], device, dtype)
    return [asdict(parameters) for parameters in shapes]


def _candidates(device: cl.Device, dtype: np.dtype) -> list[Parameters]:
    if _is_cpu(device):
        shapes = _fitting(list(_cpu_shapes(device, dtype)), device, dtype)[:1]
        shapes += [
            replace(shape, group_rows=8, item_columns=shape.vector_width) for shape in shapes
        ]
    else:
        shapes = _fitting(gpu_defaults(device.vendor, device.name, dtype), device, dtype)
        shapes = shapes or [_without_local_memory(dtype)]
    return _fitting([*shapes, _ONE_ITEM], device, dtype)


def _fitting(shapes: list[Parameters], device: cl.Device, dtype: np.dtype) -> list[Parameters]:
    return [shape for shape in dict.fromkeys(shapes) if not shape.flaw(device, dtype)]


def _is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def _gpu_shapes(dtype: np.dtype) -> Iterator[Parameters]:
    """Those that tuning tries on any GPU, in vectors of 16 bytes."""
    width = 16 // dtype.itemsize
    for group, item, depth_step in [
        ((16, 8), (8, 8), 64 // dtype.itemsize),  # the fastest on an H200
        ((16, 8), (8, 8), 8),
        ((16, 16), (8, 8), 16),
        ((16, 16), (8, 8), 8),
        ((16, 8), (8, 16), 8),
        ((8, 8), (8, 8), 8),
        ((16, 16), (8, 4), 16),
        ((16, 16), (4, 4), 16),
        ((16, 8), (4, 8), 8),
        ((16, 8), (4, 4), 16),
        ((8, 8), (4, 4), 8),
    ]:
        if item[0] * item[1] * dtype.itemsize <= 512:
            yield Parameters(*group, *item, width, depth_step, local_memory=1)
    yield _without_local_memory(dtype)


def _without_local_memory(dtype: np.dtype) -> Parameters:
    return Parameters(8, 8, 4, 4, 16 // dtype.itemsize, depth_step=4, local_memory=0)


def _cpu_shapes(device: cl.Device, dtype: np.dtype) -> Iterator[Parameters]:
    """Native vectors, with sums in half of the registers: AVX-512 has 32, and others 16 or more."""
    native_bytes = min(max(4 * device.native_vector_width_float, 16), _widest_vector_bytes(device))
    width = 1 << (native_bytes // dtype.itemsize).bit_length() - 1
    items = [(4, 4), (8, 2), (4, 2), (16, 1)] if native_bytes == 64 else [(4, 2), (8, 1), (8, 2)]
    for patch_rows, group_columns, depth_step in [(128, 1, 2), (64, 4, 2), (256, 1, 1)]:
        for item_rows, vectors in items:
            group = patch_rows // item_rows, group_columns
            yield Parameters(*group, item_rows, vectors * width, width, depth_step, local_memory=0)


def _widest_vector_bytes(device: cl.Device) -> int:
    """LLVM before 16, as in PoCL's wheel, takes Zen 4 for Zen 3 and crashes on AVX-512 vectors."""
    old_compiler = re.search(r"LLVM 1[0-5]\.", device.platform.version)
    return 32 if old_compiler and "AMD" in device.vendor else 64


def _is_power_of_two(value: object) -> bool:
    return isinstance(value, int) and value > 0 and value & (value - 1) == 0
