"""The plan as users see it."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hetmm import units
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.machine import BLAS


@dataclass(frozen=True)
class Leaf:
    """An m × k by k × n product of blocks. Those after the first along k add to C."""

    m: int
    n: int
    k: int
    offset: tuple[int, int, int]
    """Its first row, first column and first inner index."""
    engines: tuple[str, ...]
    """Those that may compute it, by the names that a Report gives them."""

    @property
    def strategy(self) -> str:
        """`"blas"`, `"single"` or `"multi"`."""
        return _strategy(self.engines)


@dataclass(frozen=True, eq=False)
class Plan:
    """How a product would run. Print it for totals and a folded tree."""

    predicted_seconds: float
    _blueprint: Blueprint | None = field(repr=False)
    """None for an empty product."""

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        if self._blueprint is None:
            return ()
        cuts, engines = self._blueprint.leaves, self._blueprint.block_engines
        return tuple(
            Leaf(len(i), len(j), len(p), (i.start, j.start, p.start), engines[len(i), len(j)])
            for p, i, j in itertools.product(cuts.inner, cuts.rows, cuts.columns)
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (self.predicted_seconds, self.leaves) == (other.predicted_seconds, other.leaves)

    def __hash__(self) -> int:
        return hash(self.predicted_seconds)

    def __str__(self) -> str:
        if self._blueprint is None:
            return "An empty product: nothing to multiply."
        return "\n".join((*_totals(self._blueprint), "", *_tree(self._blueprint)))


def _strategy(engines: tuple[str, ...]) -> str:
    return "blas" if engines == (BLAS,) else "single" if len(engines) == 1 else "multi"


def _totals(blueprint: Blueprint) -> Iterator[str]:
    problem, tiling = blueprint.problem, blueprint.tiling
    rate = units.flops(problem.flops / tiling.seconds)
    yield f"Product    {_box(problem.m, problem.n, problem.k)} (m × n × k), {problem.dtype}"
    yield f"Predicted  {units.seconds(tiling.seconds)} for {units.flops(problem.flops)}: {rate}/s"
    yield f"Profile    {blueprint.machine.profile_name}"
    shape = tiling.shape
    yield f"Leaves     {len(blueprint.leaves)}, in tiles of up to {shape.rows} × {shape.columns}"
    if tiling.parts > 1:
        yield f"Sums       k is split into {tiling.parts} parts"
    for index, (name, blocking) in enumerate(tiling.blockings.items()):
        share = tiling.speeds[name] / sum(tiling.speeds.values())
        kernel = "" if name == BLAS else f", {blocking.kernel} kernel"
        levels = f", Winograd levels: {blocking.levels}" if blocking.levels else ""
        yield f"{'' if index else 'Engines':11}{name}: {share:.0%}{kernel}{levels}"


def _tree(blueprint: Blueprint) -> Iterator[str]:
    """One line for each inner level of the recursion, then one for each kind of leaf."""
    indent = ""
    for depth, level in enumerate(blueprint.levels[:-1]):
        yield (
            f"{indent}└─ {len(level)} of {_box(*level.largest)}" if depth else _box(*level.largest)
        )
        indent = "   " * depth
    cuts = blueprint.leaves
    sizes = [Counter(map(len, spans)).items() for spans in (cuts.rows, cuts.columns, cuts.inner)]
    kinds = list(itertools.product(*sizes))
    for index, ((m, down), (n, across), (k, deep)) in enumerate(kinds, 1):
        branch = "└─" if index == len(kinds) else "├─"
        count = f"{indent}{branch} {down * across * deep} of " if len(cuts) > 1 else ""
        yield f"{count}{_box(m, n, k)}  {_strategy(blueprint.block_engines[m, n])}"


def _box(m: int, n: int, k: int) -> str:
    return f"{m} × {n} × {k}"
