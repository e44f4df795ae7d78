"""The range of magnitudes in a block, which decides the kernels that may multiply it."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Extent:
    """Bounds on the magnitudes of a block's entries (of both parts, if they are complex)."""

    smallest: float = math.inf
    """No larger than any non-zero magnitude; inf if the block is all zeros."""
    largest: float = 0.0
    """Within a part in a million of the largest magnitude; inf if the block holds inf or NaN."""

    def __or__(self, other: Extent) -> Extent:
        return Extent(min(self.smallest, other.smallest), max(self.largest, other.largest))
