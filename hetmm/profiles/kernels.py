"""The table of kernels. The planner, the profiles and the OpenCL engine all read it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

PORTABLE = "portable"

STRIP = 16
"""The format of strips pads both rows and depth to a multiple of this."""

SLAB_ROWS, SLAB_DEPTH = 128, 32
"""The sliced formats pad a block to whole slabs of this shape."""


class Extent(NamedTuple):
    """Bounds on the magnitudes of a block's entries (of both parts, if they are complex)."""

    smallest: float = math.inf
    """No larger than any non-zero magnitude; inf if the block is all zeros."""
    largest: float = 0.0
    """Within a part in a million of the largest magnitude; inf if the block holds inf or NaN."""

    def joined(self, other: Extent) -> Extent:
        return Extent(min(self.smallest, other.smallest), max(self.largest, other.largest))


class Guard:
    """Says which blocks a kernel multiplies within the accuracy contract. This one takes all."""

    def shift(self, block: Extent) -> int | None:
        """The power of two by which to scale the block, or None if no panel can hold it."""
        return 0

    def multiplies(self, left: Extent, right: Extent, shift: int, depth: int) -> bool:
        """Whether the kernel's own scaling, by `shift` in all, leaves these sums finite."""
        return True


class FiniteGuard(Guard):
    """For rows that the device scales to under 2¹⁵, so that their sums are far from overflow."""

    def shift(self, block: Extent) -> int | None:
        return 0 if block.largest < math.inf else None


class Bfloat16Guard(Guard):
    """Scales a block no more than it takes for the last bit of its least entry to be normal."""

    _CEILING = 2.0**127  # half of float32's range: room for slices that round up, and for errors

    def shift(self, block: Extent) -> int | None:
        last_bit = math.frexp(min(max(block.smallest, 2.0**-126), 1.0))[1] - 24
        shift = max(0, -126 - last_bit)
        return shift if block.largest * 2.0**shift < self._CEILING else None

    def multiplies(self, left: Extent, right: Extent, shift: int, depth: int) -> bool:
        return left.largest * right.largest * 2.0**shift * depth < self._CEILING


@dataclass(frozen=True)
class Format:
    """How a block lies in a panel. The engine has a class for each name."""

    name: str
    rows: int
    depth: int
    """A block is padded to multiples of these."""
    slices: int = 0
    """The 16-bit numbers into which an entry is cut, if it is."""
    row_scratch_bytes: int = 0

    def entry_bytes(self, real_bytes: int) -> int:
        return 2 * self.slices or real_bytes

    def panel_bytes(self, real_bytes: int, rows: int, depth: int) -> int:
        """The size of one block of `rows` real rows, with its scratch.

        >>> KERNELS[PORTABLE].format.panel_bytes(4, rows=30, depth=10)
        2048
        """
        row_bytes = round_up(depth, self.depth) * self.entry_bytes(real_bytes)
        return round_up(rows, self.rows) * (row_bytes + self.row_scratch_bytes)


@dataclass(frozen=True)
class KernelRow:
    name: str
    file: str
    dtypes: tuple[str, ...]
    capabilities: range
    """The compute capabilities that run it: 90 for NVIDIA's sm_90, and 0 for other vendors."""
    format: Format
    guard: Guard
    fallback: str | None = PORTABLE
    """Takes the blocks that the guard refuses, in the same buffers: its format is no larger."""
    precision: str = "highest"
    longest_step: int = 16384
    patch_columns: tuple[int, ...] = (128,)
    """A tensor-core kernel is built for each of these. The portable one has parameters instead."""
    most_stages: int = 4
    spare_shared_bytes: int = 0
    """Shared memory besides the ring of stages: room to align them, and for their barriers."""


_ANY, _FROM_AMPERE, _HOPPER = range(10_000), range(80, 10_000), range(90, 91)
_STRIPS = Format("strips", STRIP, STRIP)
_BFLOAT16 = Format("slabs", SLAB_ROWS, SLAB_DEPTH, slices=3)
_FLOAT16 = Format("scaled slabs", SLAB_ROWS, SLAB_DEPTH, slices=2, row_scratch_bytes=4)

_ROWS = (
    KernelRow(
        "wgmma-f16x3", "wgmma.cl", ("float32",), _HOPPER, _FLOAT16, FiniteGuard(),
        precision="high", patch_columns=(128, 256), most_stages=6, spare_shared_bytes=1280,
    ),
    KernelRow(
        "wgmma-bf16x6", "wgmma.cl", ("float32",), _HOPPER, _BFLOAT16, Bfloat16Guard(),
        patch_columns=(128, 256), most_stages=6, spare_shared_bytes=1280,
    ),
    KernelRow("mma-bf16x6", "mma_bf16.cl", ("float32",), _FROM_AMPERE, _BFLOAT16, Bfloat16Guard()),
    KernelRow("mma-f64", "mma_f64.cl", ("float64",), _FROM_AMPERE, _STRIPS, Guard()),
    KernelRow(PORTABLE, "portable.cl", ("float32", "float64"), _ANY, _STRIPS, Guard(), None),
)  # fmt: skip

KERNELS = {row.name: row for row in _ROWS}
"""Best first."""


def candidates(capability: int, dtype: str, precision: str) -> tuple[str, ...]:
    """The kernels that such a device might run for a real `dtype`, best first."""
    return tuple(
        row.name
        for row in _ROWS
        if capability in row.capabilities
        and dtype in row.dtypes
        and row.precision in ("highest", precision)
    )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
