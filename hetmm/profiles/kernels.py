"""The table of kernels. The planner, the profiles and the OpenCL engine all read it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

PORTABLE = "portable"

LEAVES = "leaves"
"""What a factorization needs besides the multiply kernels, which are the rows of the table."""

STRIP = 16
"""The format of strips pads both rows and depth to a multiple of this."""

SHEET_ROWS = 128
"""The other formats pad rows to a multiple of this."""

SCALE_BYTES = 16
"""What a format that scales each row keeps for it."""

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197)
"""Pairwise coprime. Their product leaves 58 bits for the norm of a float64 row."""

NARROW_TYPES = {
    "float16": 2, "bfloat16": 2, "bool": 1, "int8": 1, "uint8": 1,
    "int16": 2, "uint16": 2, "int32": 4, "uint32": 4,
}  # fmt: skip
"""The bytes of those that travel as they are. A device widens them, and counts them from 1."""

USES = {
    "float32": ("float32", "highest"),
    "float32-high": ("float32", "high"),
    "float64": ("float64", "highest"),
    **{name: (name, "highest") for name in ("float16", "bfloat16", "int32", "int64")},
}
"""The type and precision for which a device lists its kernels, by the name of that list."""


class Extent(NamedTuple):
    """Bounds on the magnitudes of a block's entries (of both parts, if they are complex)."""

    smallest: float = math.inf
    """No larger than any non-zero magnitude; inf if the block is all zeros."""
    largest: float = 0.0
    """Within a part in a million of the largest magnitude; inf if the block holds inf or NaN.

    Integers lie from -largest - 1 to largest.
    """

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


class Float16Guard(Guard):
    """Scales float16 clear of subnormals, beside which tensor cores drop bits of other terms."""

    def shift(self, block: Extent) -> int | None:
        shift = max(0, -14 - math.frexp(min(block.smallest, 1.0))[1])
        return shift if block.largest * 2.0**shift < 2.0**16 else None


class DigitsGuard(Guard):
    """Refuses nothing. In place of a shift, it gives the signed bytes that the integers need."""

    def shift(self, block: Extent) -> int | None:
        return next((n for n in range(1, 8) if block.largest <= 127 * (256**n // 255)), 8)


@dataclass(frozen=True)
class Format:
    """How a block lies in a panel. The engine has a class for each name."""

    name: str
    rows: int
    depth: int
    """A block is padded to multiples of these."""
    entry_bytes: int = 0
    """If they are not those of a sum."""
    row_bytes: int = 0
    """What each row has besides its entries."""
    scratch_bytes: int = 0
    """What a launch needs for each entry of its patches."""

    def panel_bytes(self, real_bytes: int, rows: int, depth: int) -> int:
        """The size of one block of `rows` real rows.

        >>> KERNELS[PORTABLE].format.panel_bytes(4, rows=30, depth=10)
        2048
        """
        entries_bytes = round_up(depth, self.depth) * (self.entry_bytes or real_bytes)
        return round_up(rows, self.rows) * (entries_bytes + self.row_bytes)


class Witness(NamedTuple):
    """What the device's guard asks of a pair of blocks. guard.cl derives the numbers."""

    reserve: str
    """The kernel that runs in this one's place if they fail. Their panels hold both formats."""
    share: int
    """The guard reads one term in so many."""
    least_overlap: float
    """The least that an entry of |A||B| may be, over the norms of its row and its column."""

    def width(self, depth: int) -> int:
        """The terms that it reads: at least 256, so that chance does not refuse sparse data."""
        return round_up(min(depth, max(256, depth // self.share)), 128)


@dataclass(frozen=True)
class KernelRow:
    name: str
    files: tuple[str, ...]
    dtypes: tuple[str, ...]
    capabilities: range
    """The compute capabilities that run it: 90 for NVIDIA's sm_90, and 0 for other vendors."""
    format: Format
    guard: Guard
    gain: float
    """Until it is measured, its rate over the portable kernel's: for strips in the same type, and
    for the other formats in float32."""
    step_bytes: int = 0
    """Of each row, in one stage of shared memory."""
    fallback: str | None = PORTABLE
    """Takes the blocks that the host's guard refuses, in the same buffers."""
    witness: Witness | None = None
    precision: str = "highest"
    longest_step: int = 16384
    """The depth of one launch, which the planner may pass by a sixteenth."""
    launch_terms: int = 0
    """What a launch spends on each entry besides its terms, as a number of terms."""
    patch_columns: tuple[int, ...] = (128,)
    """A tensor-core kernel is built for each of these. The portable one has parameters instead."""

    def panel_bytes(self, real_bytes: int, rows: int, depth: int) -> int:
        """With a reserve's panel and the witness, if any, and at least room for the fallback."""
        size = self.format.panel_bytes(real_bytes, rows, depth)
        if self.witness:
            size += KERNELS[self.witness.reserve].format.panel_bytes(real_bytes, rows, depth)
            size += round_up(rows, SHEET_ROWS) * self.witness.width(depth)
        return max(size, _STRIPS.panel_bytes(real_bytes, rows, depth))

    def scratch_bytes(self, rows: int, columns: int) -> int:
        """What a launch needs for each product of so many real rows and columns."""
        patches = round_up(rows, SHEET_ROWS) * round_up(columns, self.patch_columns[-1])
        return patches * self.format.scratch_bytes


_ANY, _FROM_AMPERE, _HOPPER = range(10_000), range(80, 10_000), range(90, 91)
_FLOAT32, _FLOAT64, _INTEGERS = ("float32",), ("float64",), ("int32", "int64")
_WGMMA, _MMA, _WIDE, _EITHER = ("wgmma.cl",), ("mma.cl",), (256,), (128, 256)

_STRIPS = Format("strips", STRIP, STRIP)
_THREE_SLICES = Format("slabs", SHEET_ROWS, 32, entry_bytes=6)
_TWO_SLICES = Format("slabs", SHEET_ROWS, 32, entry_bytes=4, row_bytes=SCALE_BYTES)
_ONE_SLICE = Format("slabs", SHEET_ROWS, 64, entry_bytes=2)
_RESIDUES = Format("residues", SHEET_ROWS, 128, len(MODULI), SCALE_BYTES, len(MODULI))
_DIGITS = Format("digits", SHEET_ROWS, 128)

_ROWS = (
    KernelRow(
        "wgmma-f16", _WGMMA, ("float16",), _HOPPER, _ONE_SLICE, Float16Guard(), 12, 128,
        patch_columns=_EITHER,
    ),
    KernelRow("mma-f16", _MMA, ("float16",), _FROM_AMPERE, _ONE_SLICE, Float16Guard(), 7, 128),
    KernelRow(
        "wgmma-bf16", _WGMMA, ("bfloat16",), _HOPPER, _ONE_SLICE, Bfloat16Guard(), 12, 128,
        patch_columns=_EITHER,
    ),
    KernelRow("mma-bf16", _MMA, ("bfloat16",), _FROM_AMPERE, _ONE_SLICE, Bfloat16Guard(), 7, 128),
    KernelRow(
        "wgmma-f16x3", _WGMMA, _FLOAT32, _HOPPER, _TWO_SLICES, FiniteGuard(), 5, 128,
        precision="high", patch_columns=_EITHER,
    ),
    KernelRow(
        "wgmma-f16x3-guarded", _WGMMA, _FLOAT32, _HOPPER, _TWO_SLICES, Bfloat16Guard(), 4.6, 128,
        witness=Witness("wgmma-bf16x6", 64, 2.0**-13), launch_terms=150, patch_columns=_EITHER,
    ),
    KernelRow(
        "wgmma-bf16x6", _WGMMA, _FLOAT32, _HOPPER, _THREE_SLICES, Bfloat16Guard(), 3, 192,
        patch_columns=_EITHER,
    ),
    KernelRow(
        "mma-f16x3-guarded", _MMA, _FLOAT32, _FROM_AMPERE, _TWO_SLICES, Bfloat16Guard(), 2.8, 128,
        witness=Witness("mma-bf16x6", 64, 2.0**-13), launch_terms=100,
    ),
    KernelRow("mma-bf16x6", _MMA, _FLOAT32, _FROM_AMPERE, _THREE_SLICES, Bfloat16Guard(), 1.7, 192),
    KernelRow(
        "wgmma-i8x15", ("wgmma_i8.cl", "residues.cl"), _FLOAT64, _HOPPER, _RESIDUES, Guard(), 1.8,
        128, witness=Witness("mma-f64", 8, 2.0**-7), launch_terms=1000, patch_columns=_WIDE,
    ),
    KernelRow(
        "mma-i8x15", ("mma_i8.cl", "residues.cl"), _FLOAT64, _FROM_AMPERE, _RESIDUES, Guard(), 1.1,
        64, witness=Witness("mma-f64", 8, 2.0**-7), launch_terms=700, patch_columns=_WIDE,
    ),
    KernelRow(
        "mma-f64", ("mma_f64.cl",), _FLOAT64, _FROM_AMPERE, _STRIPS, Guard(), 1.5, 128,
        patch_columns=(64, 128),
    ),
    KernelRow(
        "wgmma-i8", ("wgmma_i8.cl", "digits.cl"), _INTEGERS, _HOPPER, _DIGITS, DigitsGuard(), 25,
        128, patch_columns=_WIDE,
    ),
    KernelRow(
        "mma-i8", ("mma_i8.cl", "digits.cl"), _INTEGERS, _FROM_AMPERE, _DIGITS, DigitsGuard(), 16,
        64, patch_columns=_WIDE,
    ),
    KernelRow(
        PORTABLE, ("portable.cl",), (*_FLOAT32, *_FLOAT64, *_INTEGERS), _ANY, _STRIPS, Guard(), 1,
        fallback=None,
    ),
)  # fmt: skip

KERNELS = {row.name: row for row in _ROWS}
"""Best first."""


def candidates(capability: int, dtype: str, precision: str) -> tuple[str, ...]:
    """The kernels that such a device might run for one of the types in `USES`, best first."""
    return tuple(
        row.name
        for row in _ROWS
        if capability in row.capabilities
        and (dtype in row.dtypes or row.name == PORTABLE)
        and row.precision in ("highest", precision)
    )


def sums_of(dtype: str) -> str:
    """The type in which the kernels for `dtype` sum."""
    return "float32" if dtype.endswith("float16") else dtype


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
