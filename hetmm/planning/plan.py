"""All that the planner decided, and how it is shown."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hetmm import tables, units
from hetmm.planning.machine import BLAS, Machine
from hetmm.planning.shapes import Problem
from hetmm.planning.spans import Spans
from hetmm.planning.tiling import Tiling

LONGEST_DIMENSION = 10**12
"""Well within the whole numbers that a float holds exactly, which the planner relies on."""

MOST_LISTED_LEAVES = 10**6

_LABEL = 11  # characters, at the start of each line of totals


@dataclass(frozen=True)
class Cuts:
    """One level of the recursion. Its blocks are all the combinations of these spans."""

    rows: Spans
    columns: Spans
    inner: Spans

    @property
    def largest(self) -> tuple[int, int, int]:
        return len(self.rows[0]), len(self.columns[0]), len(self.inner[0])

    @property
    def count(self) -> int:
        return len(self.rows) * len(self.columns) * len(self.inner)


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
    problem: Problem = field(repr=False)
    machine: Machine = field(repr=False)
    cuts: tuple[Cuts, ...] = field(repr=False)
    """From the whole product down to the leaves."""
    leaf_engines: Mapping[tuple[int, int], tuple[str, ...]] = field(repr=False)
    """The engines that may compute a leaf, by its numbers of rows and columns."""
    tiling: Tiling = field(repr=False)

    @functools.cached_property
    def engines(self) -> tuple[str, ...]:
        return tuple(self.tiling.speeds)

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        cuts, engines = self.cuts[-1], self.leaf_engines
        if cuts.count > MOST_LISTED_LEAVES:
            raise ValueError(
                f"this plan has {cuts.count} leaves, and at most {MOST_LISTED_LEAVES} can be "
                "listed: print the plan for the number of each kind"
            )
        return tuple(
            Leaf(len(i), len(j), len(p), (i.start, j.start, p.start), engines[len(i), len(j)])
            for p, i, j in itertools.product(cuts.inner, cuts.rows, cuts.columns)
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        alike = self.cuts[-1] == other.cuts[-1] and self.leaf_engines == other.leaf_engines
        return alike and self.predicted_seconds == other.predicted_seconds

    def __hash__(self) -> int:
        return hash(self.predicted_seconds)

    def __str__(self) -> str:
        if not self.engines:
            return "An empty product: nothing to multiply."
        return "\n".join((*_totals(self), "", *_tree(self)))

    def _repr_html_(self) -> str:
        if not self.engines:
            return tables.as_html(str(self), (), ())
        rows = [(line[:_LABEL].strip(), line[_LABEL:]) for line in _totals(self)]
        return tables.as_html("", ("Plan", ""), rows)


def idle(plan: Plan) -> dict[str, str]:
    """Why each device that the plan could have used gets no work."""
    machine, on_blas = plan.machine, plan.engines == (BLAS,)
    if on_blas:
        reason = "BLAS would take under 1.25 times its time" if machine.k0 is None else "K0 says so"
    elif machine.k1 is None:
        reason = "it would gain under 3%, since the devices share the host's copying and Python"
    else:
        reason = "K1 says so"
    return {
        each.name: reason if each.kernels(plan.problem) else "it has no kernel for this type"
        for each in machine.accelerators
        if plan.engines and each.name not in plan.engines
    }


def _strategy(engines: tuple[str, ...]) -> str:
    return "blas" if engines == (BLAS,) else "single" if len(engines) == 1 else "multi"


def _totals(plan: Plan) -> Iterator[str]:
    problem, tiling = plan.problem, plan.tiling
    rate = units.flops(problem.flops / plan.predicted_seconds)
    yield f"Product    {_box(problem.m, problem.n, problem.k)} (m × n × k), {problem.dtype}"
    seconds = units.seconds(plan.predicted_seconds)
    yield f"Predicted  {seconds} for {units.flops(problem.flops)}: {rate}/s"
    yield f"Profile    {plan.machine.profile_name}"
    shape = tiling.shape
    rows, columns = min(shape.rows, problem.m), min(shape.columns, problem.n)
    yield f"Leaves     {plan.cuts[-1].count}, in tiles of up to {rows} × {columns}"
    if tiling.parts > 1:
        yield f"Sums       k is split into {tiling.parts} parts"
    for index, (name, blocking) in enumerate(tiling.blockings.items()):
        share = tiling.speeds[name] / sum(tiling.speeds.values())
        kernel = "" if name == BLAS else f", {blocking.kernel} kernel"
        levels = f", Winograd levels: {blocking.levels}" if blocking.levels else ""
        yield f"{'' if index else 'Engines':{_LABEL}}{name}: {share:.0%}{kernel}{levels}"
    for index, (name, reason) in enumerate(idle(plan).items()):
        yield f"{'' if index else 'Idle':{_LABEL}}{name}: {reason}"


def _tree(plan: Plan) -> Iterator[str]:
    """One line for each inner level of the recursion, then one for each kind of leaf."""
    indent = ""
    for depth, level in enumerate(plan.cuts[:-1]):
        count = f"{indent}└─ {level.count} of " if depth else ""
        yield f"{count}{_box(*level.largest)}"
        indent = "   " * depth
    cuts = plan.cuts[-1]
    sizes = [spans.lengths().items() for spans in (cuts.rows, cuts.columns, cuts.inner)]
    kinds = list(itertools.product(*sizes))
    for index, ((m, down), (n, across), (k, deep)) in enumerate(kinds, 1):
        branch = "└─" if index == len(kinds) else "├─"
        count = f"{indent}{branch} {down * across * deep} of " if cuts.count > 1 else ""
        yield f"{count}{_box(m, n, k)}  {_strategy(plan.leaf_engines[m, n])}"


def _box(m: int, n: int, k: int) -> str:
    return f"{m} × {n} × {k}"
