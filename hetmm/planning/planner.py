"""The recursive quadrant planner: cuts a product into leaves and picks each leaf's engines.

All blocks of a level are cut alike, so the leaves form a grid. A dimension half as long as another,
or less, is left whole. Leaves that share a block of C share its engines, so a tile never moves
along k. If C is small and k long, k is dealt out instead, and the parts are summed in a fixed
order.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hetmm.errors import DeviceError
from hetmm.planning import tiling, winograd
from hetmm.planning.machine import BLAS, Accelerator, Machine
from hetmm.planning.plan import LONGEST_DIMENSION, Cuts, Plan
from hetmm.planning.shapes import Problem, TileShape
from hetmm.planning.spans import Spans
from hetmm.planning.tiling import Tiling, better

# A rival must be predicted this much faster to be chosen, since the model is only so exact.
_WORTH_A_DEVICE = 0.8  # the model's whole error, since losing to NumPy is the worst outcome
_WORTH_ANOTHER_DEVICE = 0.97
_WORTH_THE_CPU = 0.9
_WORTH_A_LEVEL = 0.96

_CRAMPED = 8  # given levels bind, until tiles are so many times smaller and the product slower

_LARGEST_THRESHOLD = 1 << 17


@dataclass(frozen=True)
class Thresholds:
    """Where the strategy for a square product changes; None if it never does."""

    k0: int | None
    k1: int | None
    recursion_point: int | None
    pinned: frozenset[str]
    """Those that were given rather than derived from the cost model."""
    profile: str


def thresholds(machine: Machine, unit: Problem) -> Thresholds:
    """For square products of the type and precision of `unit`."""

    def square(n: int) -> Problem:
        return replace(unit, m=n, n=n, k=n)

    def first_size(holds: Callable[[tuple[str, ...]], bool]) -> int | None:
        sizes = range(1, _LARGEST_THRESHOLD)
        index = bisect.bisect(sizes, False, key=lambda n: holds(plan(machine, square(n)).engines))
        return sizes[index] if index < len(sizes) else None

    devices = _able(machine, unit)
    k0, k1, recursion_point = machine.k0, machine.k1, machine.recursion_point
    if k0 is None and devices:
        k0 = first_size(lambda engines: engines != (BLAS,))
    if k1 is None and len(devices) > 1:
        k1 = first_size(lambda engines: len(set(engines) - {BLAS}) > 1)
    if recursion_point is None and devices:
        recursion_point = _resident_edge(machine, square(1 << 20), devices[0])
    return Thresholds(k0, k1, recursion_point, machine.pinned, machine.profile_name)


def plan(machine: Machine, problem: Problem) -> Plan:
    if 0 in (problem.m, problem.n, problem.k):
        nothing = Tiling(TileShape(0, 0, 0), 1, {}, {}, 0.0)
        return Plan(0.0, problem, machine, (Cuts(*[Spans(0, 0)] * 3),), {}, nothing)
    sizes = problem.m, problem.n, problem.k
    if max(sizes) > LONGEST_DIMENSION:
        raise ValueError(
            f"cannot plan {problem.m} × {problem.n} × {problem.k}: no dimension may be longer "
            f"than {LONGEST_DIMENSION:.0e}, so multiply it in parts"
        )
    if not machine.winograd or problem.symmetric or not problem.floating:
        return _plan(machine, problem)
    if machine.winograd != "auto":
        most = winograd.usable_levels(int(machine.winograd), *sizes)
        classic, plans = _plan(machine, problem), _fitting(machine, problem, range(most, 0, -1))
        return next((x for x in plans if not _is_cramped(x.tiling, classic.tiling)), classic)
    best, most = _plan(machine, problem), winograd.usable_levels(winograd.MOST_AUTO_LEVELS, *sizes)
    for deeper in _fitting(machine, problem, range(1, most + 1)):
        if deeper.predicted_seconds < _WORTH_A_LEVEL * best.predicted_seconds:
            best = deeper
    return best


def _fitting(machine: Machine, problem: Problem, levels: range) -> Iterator[Plan]:
    """A plan for each number of Winograd's levels whose products fit in memory."""
    for count in levels:
        with contextlib.suppress(DeviceError):
            yield _plan(machine, replace(problem, levels=count))


def _is_cramped(deeper: Tiling, classic: Tiling) -> bool:
    """Whether the levels fit only in tiles so small that they take many times as long."""
    small = _CRAMPED * deeper.shape.entries <= classic.shape.entries
    return small and deeper.seconds > _CRAMPED * classic.seconds


def _plan(machine: Machine, problem: Problem) -> Plan:
    devices = _able(machine, problem)
    whole = Cuts(Spans(problem.m), Spans(problem.n), Spans(problem.k))
    cuts = [whole, *_quadrants(whole, machine.recursion_point)]
    search = _Search(problem, machine, cuts[-1].largest, devices)

    best = search.for_leaf(cuts[-1].largest)
    if machine.recursion_point is None and (resident := _resident_cuts(problem, best)):
        cuts.append(resident)

    # Leaves that share a block of C share its engines, so that a tile never moves along k.
    leaves = cuts[-1]
    blocks = itertools.product(leaves.rows.lengths(), leaves.columns.lengths())
    engines = {x: tuple(search.for_leaf((*x, leaves.largest[2])).speeds) for x in blocks}
    chosen = search.covering([*engines.values()])
    return Plan(chosen.seconds, problem, machine, tuple(cuts), engines, chosen)


class _Search:
    """Prices sets of engines for one problem, each set once."""

    def __init__(
        self,
        problem: Problem,
        machine: Machine,
        leaf: tuple[int, int, int],
        devices: Sequence[Accelerator],
    ) -> None:
        self._problem, self._machine, self._leaf, self._devices = problem, machine, leaf, devices
        self._priced: dict[tuple[int, bool], Tiling | None] = {}

    def for_leaf(self, leaf: tuple[int, int, int]) -> Tiling:
        """The paper's rule where K0 and K1 are given, and the cost model for what that leaves."""
        machine, volume, everyone = self._machine, leaf[0] * leaf[1] * leaf[2], len(self._devices)
        if not everyone or (machine.use_cpu and machine.k0 is not None and volume < machine.k0**3):
            return self._only(0, with_blas=True)
        if machine.k1 is not None and volume >= machine.k1**3:
            return self._only(everyone)

        best = self._only(1)
        if machine.k1 is None:
            for count in range(2, everyone + 1):
                best = better(best, self._price(count), _WORTH_ANOTHER_DEVICE)
            if machine.use_cpu and machine.k0 is None and self._cpu_might_help(best):
                best = better(best, self._price(len(best.speeds), True), _WORTH_THE_CPU)
        if machine.use_cpu and machine.k0 is None and not machine.needs_device:
            best = better(self._only(0, with_blas=True), best, _WORTH_A_DEVICE)
        return best

    def covering(self, choices: Sequence[tuple[str, ...]]) -> Tiling:
        """One tiling for all the engines that any leaf uses."""
        devices = max(len(set(names) - {BLAS}) for names in choices)
        return self._only(devices, any(BLAS in names for names in choices))

    def _cpu_might_help(self, best: Tiling) -> bool:
        """An OpenCL CPU device has the cores already, and beside a fast GPU they add too little."""
        alone = self._only(0, with_blas=True)
        idle = all(device.profile.kind != "cpu" for device in self._devices)
        return idle and alone.seconds * (1 - _WORTH_THE_CPU) < best.seconds

    def _price(self, devices: int, with_blas: bool = False) -> Tiling | None:
        """The tiling for the fastest `devices`."""
        if (devices, with_blas) not in self._priced:
            given = self._problem, self._machine, self._leaf
            self._priced[devices, with_blas] = (
                tiling.for_devices(*given, self._devices[:devices], with_blas)
                if devices
                else tiling.for_blas(*given)
            )
        return self._priced[devices, with_blas]

    def _only(self, devices: int, with_blas: bool = False) -> Tiling:
        if (priced := self._price(devices, with_blas)) is None:
            names = ", ".join(device.name for device in self._devices[:devices])
            raise DeviceError(f"not even the smallest blocks fit on {names}: raise memory_limit")
        return priced


def _able(machine: Machine, problem: Problem) -> list[Accelerator]:
    """The devices that have a kernel for the problem, fastest first."""
    able = [device for device in machine.accelerators if device.kernels(problem)]
    return sorted(able, key=lambda device: -device.kernels(problem)[0].rates[-1].flops_per_second)


def _quadrants(cuts: Cuts, recursion_point: int | None) -> Iterator[Cuts]:
    """Each level of the recursion. A dimension half as long as another, or less, is left whole."""
    longest = max(cuts.largest)
    if recursion_point is None or longest <= recursion_point:
        return

    def cut(spans: Spans) -> Spans:
        return spans if 2 * len(spans[0]) <= longest else spans.halved()

    quadrants = Cuts(cut(cuts.rows), cut(cuts.columns), cut(cuts.inner))
    yield quadrants
    yield from _quadrants(quadrants, recursion_point)


def _resident_cuts(problem: Problem, chosen: Tiling) -> Cuts | None:
    """Leaves as large as the block of C that stays on the fastest engine, if that is not all."""
    blocking = next(iter(chosen.blockings.values()))
    if blocking.group is None:
        return None
    rows = Spans.under(problem.m, blocking.group[0] * blocking.shape.rows)
    columns = Spans.under(problem.n, blocking.group[1] * blocking.shape.columns)
    if len(rows) == len(columns) == 1:
        return None
    return Cuts(rows, rows if problem.symmetric else columns, Spans(problem.k))


def _resident_edge(machine: Machine, huge: Problem, device: Accelerator) -> int | None:
    """The edge of the block of C that stays on a device when nothing else can."""
    priced = tiling.for_devices(huge, machine, (huge.m, huge.n, huge.k), [device])
    blocking = priced.blockings[device.name] if priced else None
    if blocking is None or blocking.group is None:
        return None
    return int((blocking.group[0] * blocking.group[1] * blocking.shape.entries) ** 0.5)
