"""The arithmetic of Winograd's form of Strassen's recursion, for the planner and the engines.

Each level makes seven products of half the size, in place of eight, with fifteen sums.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from hetmm.profiles.kernels import Extent, Guard

MOST_DEVICE_LEVELS = 3
"""On a device each level makes panels and tiles 7/4 as large."""

MOST_AUTO_LEVELS = 4

_LONGEST_K = 1 << 24
_LARGEST = {"float32": 2.0**127, "float64": 2.0**1023}


def usable_levels(levels: int, *sizes: int) -> int:
    """No more than leave every dimension two long."""
    return max(0, min(levels, min(sizes).bit_length() - 2))


def halved(size: int, levels: int) -> int:
    return -(-size // (1 << levels))


def work_fraction(levels: int) -> float:
    return (7 / 8) ** levels


def host_scratch_entries(m: int, n: int, k: int, levels: int) -> int:
    """Each level holds a quadrant of A, one of B and one of C."""
    return sum((m * k + k * n + m * n) >> 2 * level for level in range(1, levels + 1))


def host_summed_entries(m: int, n: int, k: int, levels: int) -> float:
    """The entries that all the sums write."""
    return sum((7 / 4) ** i for i in range(levels)) * (4 * m * k + 4 * k * n + 7 * m * n) / 4


def largest_sum(largest: float, levels: int) -> float:
    """An operand of a product may be a sum of four quadrants."""
    return largest * 4.0**levels


def is_safe(largest_a: float, largest_b: float, levels: int, real_dtype: str) -> bool:
    """Whether entries of these magnitudes are finite and no sum of theirs can overflow.

    Otherwise an inf would meet its own negative and spread NaN, so the classic product is used.
    """
    a, b = largest_sum(largest_a, levels), largest_sum(largest_b, levels)
    product = largest_sum(a * b, levels) * _LONGEST_K
    return math.isfinite(product) and max(a, b, product) < _LARGEST[real_dtype]


@dataclass(frozen=True)
class SumsGuard(Guard):
    """A kernel's guard, for blocks that reach the kernel as sums."""

    guard: Guard
    levels: int
    real_dtype: str

    def shift(self, block: Extent) -> int | None:
        safe = is_safe(block.largest, 0, self.levels, self.real_dtype)
        return self.guard.shift(self._summed(block)) if safe else None

    def multiplies(self, left: Extent, right: Extent, shift: int, depth: int) -> bool:
        safe = is_safe(left.largest, right.largest, self.levels, self.real_dtype)
        return safe and self.guard.multiplies(self._summed(left), self._summed(right), shift, depth)

    def _summed(self, block: Extent) -> Extent:
        return Extent(block.smallest, largest_sum(block.largest, self.levels))
