"""What the runtime computes: `left · rightᵀ`, read in keyed blocks and written to a destination."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from hetmm.operands.destination import Destination
from hetmm.operands.kept import Lease
from hetmm.operands.stacks import Stack
from hetmm.planning.shapes import Problem


@dataclass(frozen=True)
class Source:
    """An operand with k last: A, or the transpose of B."""

    stack: Stack
    name: Hashable
    """Equal for two sources of a call only if they are the same matrices."""
    lease: Lease | None = None
    """Set if its blocks may outlive the call."""

    def strip(self, items: range, rows: range) -> Hashable:
        """The key of these rows: equal keys mean equal contents."""
        return self.lease, self.name, self.stack.place(items), rows


@dataclass(frozen=True)
class Product:
    problem: Problem
    left: Source
    right: Source
    destination: Destination
    fresh: np.ndarray | None = None
    """The result, if it is newly allocated and so has no pages yet."""

    @property
    def dtype(self) -> np.dtype:
        return self.destination.dtype
