"""The one contract behind which every multiply kernel sits.

A product is computed as ``left · rightᵀ``, so both operands are *blocks* of ``rows × depth``
entries, and X.T @ X uses one block for both. A block arrives on the device as it lay on the host.
`Kernel.prepare` rewrites it as a *panel*: padded with zeros and laid out as the kernel likes.
`Kernel.multiply` turns two panels into a *tile* of C.

Kernels are real. A complex block is a real one of twice the rows: row 2r holds the real parts of
row r, and row 2r + 1 the imaginary parts. The engine folds the four real products afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyopencl as cl

from hetmm.host.extent import Extent


@dataclass(frozen=True)
class Layout:
    """How `count` blocks lie, densely and one after another, in an upload buffer."""

    count: int
    rows: int
    depth: int
    rows_first: bool
    """True: entry (r, l) is at r·depth + l. False: it is at l·rows + r."""
    parts: int = 1
    """Real numbers in an entry: 2 if it is complex."""


@dataclass(frozen=True)
class Panel:
    """`count` prepared blocks, one after another."""

    buffer: cl.Buffer
    layout: Layout
    extent: Extent

    @property
    def real_rows(self) -> int:
        return self.layout.rows * self.layout.parts


class Kernel(Protocol):
    """A built kernel for one real type. Its methods only enqueue, and one thread calls them."""

    name: str

    def panel_bytes(self, layout: Layout) -> int:
        """The size of buffer that `prepare` fills."""

    def represents(self, extent: Extent) -> bool:
        """Whether a panel can hold a block of these magnitudes within the accuracy bound."""

    def multiplies(self, left: Panel, right: Panel) -> bool:
        """Whether a product of two of its panels is safe from overflow of its own making."""

    def prepare(
        self, queue: cl.CommandQueue, upload: cl.Buffer, panel: Panel, after: Sequence[cl.Event]
    ) -> list[cl.Event]:
        """Fill `panel.buffer` from `upload`. Returns an event for each launch, in order."""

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
        """Store ``left · rightᵀ`` in `tile`, or with `accumulate` add it.

        The tile is dense and row-major, ``count × left.real_rows × right.real_rows``, and nothing
        beyond that is touched. A panel whose count is 1 is used for every product of the stack.
        With `upper`, work-groups wholly below the diagonal do nothing, and their entries are
        undefined.
        """
