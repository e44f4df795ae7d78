"""Says where each call runs, by one table of times, and starts the devices when that will pay.

`Router.choose` is the only way to a decision, and `Router.observe` the only way for a time to come
back. docs/tuning.md has the rules.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hetmm.engines import hardware
from hetmm.operands.plain import FLOPS_PER_TERM, TINY_VOLUME
from hetmm.planning.machine import BLAS, THRESHOLDS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem, Side
from hetmm.runtime.options import Options
from hetmm.runtime.plans import ANY, ON_DEVICES, ON_HOST, Plans, Restriction
from hetmm.runtime.race import CLEAR_WIN, Race, Standing
from hetmm.runtime.starting import Starter, kind_of

_CALL_SECONDS = 2.5e-4  # about the least that any device takes over a call, whatever its size
_UNSEEN_SECONDS = 2e-3  # choosing and observing take a fiftieth of a call this long
START_SECONDS = 0.4  # what a GPU's start and its driver's exit take from a program, measured
_TINY_FLOPS = 2**26  # LAPACK takes a millisecond or two over these, which no device clearly beats
_LONG_SECONDS = 0.3  # NumPy sees no Ctrl-C during a product, and a plan costs one this long nothing

_FORKED = "BLAS ran it, since OpenCL does not survive a fork."
_NO_KERNEL = "NumPy ran it, since no kernel takes its type."
_TOO_SOON = "BLAS ran it, since the products so far are too brief to be worth starting a device."
_STARTING = "BLAS ran it while the devices were starting."
_CPU_ALONE = "BLAS ran it, since no GPU or accelerator is in use."
NO_DEVICE = "BLAS ran it, since no chosen device works and has a kernel for it."

Sizes = tuple[int, int, int, int]
"""m, n, k, and the number of such products in a stack."""

_MATRIX = Side(stacked=False)


@dataclass(frozen=True, eq=False)
class Operation:
    """A kind of call, whose times are kept apart from those of other kinds.

    One that is not a product overrides its times, and gives as its sizes those of a product with
    about as many flops and entries.
    """

    like: Problem
    """A product that needs the same kernels, in any type and size."""

    def problem(self, dtype: np.dtype, sizes: Sizes) -> Problem:
        m, n, k, count = sizes
        return replace(
            self.like, m=m, n=n, k=k, count=count, dtype=dtype.name, itemsize=dtype.itemsize
        )

    def seconds(self, plan: Plan) -> float:
        """The first guess at its time on the engines of this plan, which is for that product."""
        return plan.predicted_seconds

    def least_seconds(self, problem: Problem) -> float:
        """About what any device takes over it, besides the arithmetic and the copying."""
        return _CALL_SECONDS


@functools.cache
def product(precision: str = "highest", likeness: str = "", scaled: bool = False) -> Operation:
    """The products of two plain matrices, which may be `"symmetric"` or `"squared"`."""
    traits = {"symmetric": likeness == "symmetric", "squared": likeness == "squared"}
    traits |= {"suits_blas": not scaled, "blended": scaled}
    unit = Problem(1, 1, 1, precision=precision, left=_MATRIX, right=_MATRIX)
    return _like(replace(unit, **traits))  # type: ignore[arg-type]


@functools.lru_cache(256)
def described(problem: Problem) -> tuple[Operation, np.dtype, Sizes]:
    """The arguments of `choose` for a product."""
    like = replace(problem, m=1, n=1, k=1, count=1, dtype="float32", itemsize=4)
    return _like(like), np.dtype(problem.dtype), (problem.m, problem.n, problem.k, problem.count)


_like = functools.cache(Operation)


class _Entry(NamedTuple):
    race: Race
    devices: str
    """The names of those in the race. Until any is ready there are none, and `why` says why."""
    why: str
    long: bool
    """Whether BLAS is predicted to take long over each product."""
    plain: bool
    """Whether its calls are single products that BLAS takes as they lie."""


class Choice(NamedTuple):
    """Where one call runs. Its `str` is a sentence that says why."""

    on_devices: bool
    only: Restriction
    """What its plan is made for."""
    why: str | Standing
    as_given: bool = False
    """Whether NumPy or SciPy may do the call itself, since a plan would add nothing."""
    long: bool = False
    """Whether, even so, a plan's several calls of BLAS would let Ctrl-C in sooner."""
    entry: _Entry | None = None
    dtype: np.dtype | None = None
    work: int = 0

    def __str__(self) -> str:
        why, entry = self.why, self.entry
        return why if isinstance(why, str) else why.told(entry.devices if entry else "", self.work)


class Router:
    def __init__(self, options: Options, plans: Plans, starter: Starter) -> None:
        self._options, self._plans, self._starter = options, plans, starter
        self._roster, self._version, self._table = plans.roster, 0, dict[Hashable, _Entry]()
        self._is_bound, self._savable_seconds = False, 0.0
        """What devices could have saved of the calls that BLAS did for want of them."""
        self.waits = False
        """Whether a call waits for the devices that the profile favours to start."""

        # Pins in a profile that was not named are not read for the smallest products.
        k0, k1, recursion_point = map(options.given, THRESHOLDS)
        pinned = min([size**3 for size in (k0, k1) if size is not None], default=math.inf)
        self.pinned_volume = pinned if options.use_cpu else 0
        """The least m·n·k that the options send to the devices."""
        watched = options.progress or options.trace
        self._plans_all = bool(watched or recursion_point or options.winograd not in (0, "auto"))
        self.unplanned_volume = 0 if self._plans_all else self.pinned_volume
        """From this m·n·k on, the options want a plan for every product."""
        self._tiny = dict.fromkeys(FLOPS_PER_TERM, min(TINY_VOLUME, self.unplanned_volume))
        self.brief_volumes = self._tiny.copy()
        """By type: a product of plain matrices with less m·n·k is NumPy's, and is not timed."""
        self.least_flops = least = min(_TINY_FLOPS, self.unplanned_volume)
        self.brief_flops = defaultdict[Hashable, float](lambda: least)
        """The same for each function of linalg."""

    def choose(
        self, operation: Operation, dtype: np.dtype, sizes: Sizes, only: Restriction = ANY
    ) -> Choice:
        if (only.kernel or not self._options.use_cpu) and not hardware.forked and only != ON_HOST:
            return _insisted(only)
        if self._version != self._roster.version:
            self._begin_again()
        bound = self._is_bound or only.kernel or hardware.forked
        if bound and (choice := self._by_options(operation.problem(dtype, sizes), only)):
            return choice
        m, n, k, count = sizes
        work, entries = count * m * n * k, count * (m * k + k * n + m * n)
        key = operation, dtype, work.bit_length(), entries.bit_length()
        if (entry := self._table.get(key)) is None:
            entry = self._table[key] = self._enter(operation, operation.problem(dtype, sizes))
        standing = entry.race.standing
        if entry.why and self._start_if_repaid(operation, dtype, sizes, standing, work):
            choice = self.choose(operation, dtype, sizes)  # its time is no guide to later calls'
            return choice._replace(why=str(choice), entry=None)
        if standing.side:
            return Choice(True, ON_DEVICES, standing, False, False, entry, dtype, work)
        why, long = entry.why or standing, entry.long
        return Choice(False, ON_HOST, why, self._is_as_given(long), long, entry, dtype, work)

    def observe(self, choice: Choice, seconds: float) -> bool:
        """`seconds` is all that the caller waited. True if such calls are too brief to route."""
        side, _, _, as_given, _, entry, dtype, work = choice
        if entry is None:
            return False
        entry.race.observe(side, work, seconds)
        due, _, (on_blas, on_devices), (timed, _) = entry.race.standing
        saving = _saving(on_blas, on_devices) * work
        self._savable_seconds += saving if entry.why else 0.0
        brief = _CALL_SECONDS if due or saving else _UNSEEN_SECONDS
        is_brief = as_given and timed and on_blas * work < brief
        if is_brief and entry.plain and dtype in self._tiny:
            volume = max(self.brief_volumes[dtype], work + 1)
            self.brief_volumes[dtype] = min(volume, self.unplanned_volume)
        return is_brief

    def _begin_again(self) -> None:
        """Engines have come or gone, so every race does."""
        self._version, self._table, rules = self._roster.version, {}, self._plans.machine(ON_HOST)
        self._is_bound = self._options.deterministic or (rules.k0, rules.k1) != (None, None)
        self.brief_volumes |= self._tiny
        self.brief_flops.clear()

    def _is_as_given(self, long: bool) -> bool:
        return not (self._plans_all or (long and self._options.winograd))

    def _by_options(self, problem: Problem, only: Restriction) -> Choice | None:
        """None if they leave the choice open."""
        plans, volume = self._plans, problem.m * problem.n * problem.k
        rules = plans.machine(ON_HOST)
        if hardware.forked or only.kernel:
            option, on_devices = "kernel='blas'", False
        elif self._options.deterministic:
            option, on_devices = "deterministic=True", plans.get(problem).plan.engines != (BLAS,)
        elif rules.k0 is not None:
            option, on_devices = f"k0={rules.k0}", volume >= rules.k0**3
        elif rules.k1 is not None and volume >= rules.k1**3:
            option, on_devices = f"k1={rules.k1}", True
        else:
            return None
        why = _FORKED if hardware.forked else _required(option, on_devices)
        if on_devices:
            return Choice(True, ANY, why)
        long = plans.get(problem, ON_HOST).plan.predicted_seconds > _LONG_SECONDS * problem.count
        return Choice(False, ON_HOST, why, self._is_as_given(long), long)

    def _enter(self, operation: Operation, problem: Problem) -> _Entry:
        plans, work = self._plans, problem.count * problem.m * problem.n * problem.k
        on_blas = operation.seconds(plans.get(problem, ON_HOST).plan)
        devices, why = "", self._why_no_race(problem)
        if not why:
            plan = plans.get(problem, ON_DEVICES).plan
            devices, on_devices = " with ".join(plan.engines), operation.seconds(plan)
        elif why in (_TOO_SOON, _STARTING):  # any device would wait for the host to copy A, B and C
            copying = plans.machine(ON_HOST).host.packing_bytes_per_second
            on_devices = operation.least_seconds(problem) + problem.least_bytes / copying
        else:
            on_devices = math.inf
        race = Race((on_blas / work, on_devices / work), open_=not why)
        plain = operation.like.suits_blas and problem.count == 1
        long = on_blas > _LONG_SECONDS * problem.count
        return _Entry(race, devices, why, long, plain)

    def _why_no_race(self, problem: Problem) -> str:
        plans, starting = self._plans, self._roster.starts.get(kind_of(problem))
        if problem.real_dtype is None:
            return _NO_KERNEL
        if plans.ready(problem):
            return ""
        if starting or not plans.inventory.listed:
            return _STARTING if starting else _TOO_SOON
        if not plans.inventory.devices:
            return _CPU_ALONE
        able = any(device.kernels(problem) for device in plans.machine().accelerators)
        return _TOO_SOON if able and starting is None else NO_DEVICE

    def _start_if_repaid(
        self, operation: Operation, dtype: np.dtype, sizes: Sizes, standing: Standing, work: int
    ) -> bool:
        """Start the devices once BLAS's calls would have paid for that. True if any began to.

        The call waits for them if it is to, or if it would end sooner even so.
        """
        (on_blas, on_devices), like, starter = standing.paces, operation.like, self._starter
        saving, kept = _saving(on_blas, on_devices) * work, like.left.kept or like.right.kept
        repaid = self._roster.has_started or self._savable_seconds + saving > START_SECONDS
        if on_devices == math.inf or not (kept or (repaid and saving > 0)):
            return False
        problem, version = operation.problem(dtype, sizes), self._roster.version
        if (waits := kept or self.waits) or saving > max(START_SECONDS, starter.least_seconds()):
            plan = self._plans.get(problem).plan
            if waits or starter.seconds(plan) + operation.seconds(plan) < on_blas * work:
                starter.wait_for(plan)
        if repaid and saving > 0:
            starter.begin(problem)
        return version != self._roster.version


def _saving(on_blas: float, on_devices: float) -> float:
    return on_blas - on_devices if on_devices < CLEAR_WIN * on_blas else 0.0


@functools.cache
def _insisted(only: Restriction) -> Choice:
    option = f"kernel={only.kernel!r}" if only.kernel else "use_cpu=False"
    return Choice(True, only, _required(option, on_devices=True))


def _required(option: str, on_devices: bool) -> str:
    return f"It was planned for {'the devices' if on_devices else BLAS}, as {option} requires."
