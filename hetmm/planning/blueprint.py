"""All that the planner decided. A `Plan` shows it to users, and `lowering` turns it into tasks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hetmm.planning.machine import Machine
from hetmm.planning.shapes import Problem
from hetmm.planning.tiling import Tiling


@dataclass(frozen=True)
class Cuts:
    """One level of the recursion. Its blocks are all the combinations of these spans."""

    rows: tuple[range, ...]
    columns: tuple[range, ...]
    inner: tuple[range, ...]

    @property
    def largest(self) -> tuple[int, int, int]:
        return len(self.rows[0]), len(self.columns[0]), len(self.inner[0])

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns) * len(self.inner)


@dataclass(frozen=True, eq=False)
class Blueprint:
    problem: Problem
    machine: Machine
    levels: tuple[Cuts, ...]
    """From the whole product down to the leaves."""
    block_engines: Mapping[tuple[int, int], tuple[str, ...]]
    """The engines that may compute a leaf, by its numbers of rows and columns."""
    tiling: Tiling

    @property
    def leaves(self) -> Cuts:
        return self.levels[-1]

    @property
    def engines(self) -> tuple[str, ...]:
        return tuple(self.tiling.speeds)
