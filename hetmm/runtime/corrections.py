"""Corrects a profile's rates by what each engine's work really took. It reads no clock.

A correction is a factor on the time of one stage of an engine, for one type and one octave of
sizes; other sizes take the nearest. It is coarse on purpose: it mends a profile that is plainly
wrong, and noise never moves it, so a plan that was right stays. `comparison` settles close calls.
"""

from __future__ import annotations

import math
from dataclasses import replace

from hetmm.engines.protocol import MULTIPLY, Meter
from hetmm.planning import cost
from hetmm.planning.machine import BLAS, Accelerator, Machine
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.profiles.rates import scaled
from hetmm.profiles.schema import HostProfile, rate_at

TOLERANCE = 3.0
"""A rate that is right within this factor stands. Hosts of one name differ twofold."""

BRIEF_SECONDS = 2.5e-4
"""No device saves enough on a product that BLAS does sooner than this to be worth starting."""

TIMINGS_TO_SLOW = 3
"""A compile, a page fault or another program makes an odd timing long. None makes one short."""

_TIMINGS_TO_SPEED_UP = 2
_FILLING_SECONDS = 1e-3  # a launch this long fills the device, however small its tile
_NEXT_TO_NOTHING = 1e-9

_ARITHMETIC, _LINK = "arithmetic", "link"


class Correction:
    """How many times longer one stage takes than its profile says."""

    def __init__(self, lenient: bool) -> None:
        """If `lenient`, slowness at one size is held against larger ones only if two sizes show it.

        On a busy host, each call of BLAS waits for its threads, which is no sign of a low rate.
        """
        self._lenient = lenient
        self._factors: dict[int, float] = {}
        self._ratios: dict[int, tuple[float, ...]] = {}

    def at(self, octave: int) -> float:
        factors = self._factors  # it is replaced, never changed, so any thread may read it
        if not factors:
            return 1.0
        nearest = min(factors, key=lambda x: (abs(x - octave), -x))
        factor, below = factors[nearest], factors.get(nearest - 1, math.inf)
        confirmed = factor / TOLERANCE < below < factor * TOLERANCE
        return min(factor, 1.0) if self._lenient and nearest < octave and not confirmed else factor

    def note(self, octave: int, ratio: float) -> bool:
        """Take one timing, over the profile's. True if any size's factor may have changed."""
        ratios = self._ratios[octave] = (*self._ratios.get(octave, ()), ratio)[-TIMINGS_TO_SLOW:]
        if len(ratios) < _TIMINGS_TO_SPEED_UP:
            return False
        old = new = self.at(octave)
        least, most = min(ratios), max(ratios[-_TIMINGS_TO_SPEED_UP:])
        if most < old / TOLERANCE:
            new = most
        elif least > old * TOLERANCE:
            if len(ratios) < TIMINGS_TO_SLOW:
                return False
            new = least
        elif octave in self._factors:
            return False
        if least >= 1 / TOLERANCE and most <= TOLERANCE:
            new = 1.0
        changed = {old, *self._factors.values()} != {new}
        self._factors = {**self._factors, octave: new}
        return changed

    def pardon(self, octave: int) -> bool:
        """Forget that larger sizes were slower than this one. True if any was."""
        most = TOLERANCE * self.at(octave)
        slow = {size for size, factor in self._factors.items() if size > octave and factor > most}
        self._factors = {size: x for size, x in self._factors.items() if size not in slow}
        self._ratios = {size: x for size, x in self._ratios.copy().items() if size not in slow}
        return bool(slow)


class Corrections:
    """Those of all the engines. Machines that it is given have their profiles' own rates."""

    def __init__(self) -> None:
        self._all: dict[tuple[str, str, str | None], Correction] = {}

    def applied(self, machine: Machine, problem: Problem) -> Machine:
        """The machine as it has proved to be, for this type and size."""
        octave = _octave(problem)

        def factor(engine: str, stage: str) -> float:
            return self._of(engine, stage, problem).at(octave)

        devices = tuple(
            _slowed_device(x, factor(x.name, _ARITHMETIC), factor(x.name, _LINK))
            for x in machine.accelerators
        )
        host = _slowed_host(machine.host, factor(BLAS, _ARITHMETIC))
        return replace(machine, host=host, accelerators=devices)

    def note_blas(self, host: HostProfile, problem: Problem, seconds: float) -> bool:
        """One call of BLAS did all of the problem."""
        size = (problem.m * problem.n * problem.k) ** (1 / 3)
        expected = problem.flops / cost.blas_rate(host, problem, size)
        return self._note(BLAS, _ARITHMETIC, problem, seconds, expected)

    def note_engine(self, machine: Machine, plan: Plan, meter: Meter, seconds: float) -> bool:
        """The meter is of the engine's part in a run of the plan, which took `seconds` in all."""
        problem, name = plan.problem, meter.name
        blocking, multiplying = plan.tiling.blockings[name], meter.seconds[MULTIPLY]
        if blocking.levels or not meter.flops:
            return False
        size = (blocking.shape.entries * blocking.depth / blocking.shape.count) ** (1 / 3)
        if name == BLAS:
            expected = meter.flops / cost.blas_rate(machine.host, problem, size)
            return self._note(name, _ARITHMETIC, problem, multiplying, expected)

        device = next(each for each in machine.accelerators if each.name == name)
        kernel = next((x for x in device.kernels(problem) if x.name == blocking.kernel), None)
        if kernel is None:
            return False
        size = min(size * blocking.shape.count ** (1 / 3), math.sqrt(blocking.shape.entries))
        if multiplying > _FILLING_SECONDS * max(1, sum(meter.launches.values())):
            size = math.inf
        expected = meter.flops / rate_at(kernel.rates, size)
        changed = self._note(name, _ARITHMETIC, problem, multiplying, expected)
        if plan.engines == (name,) and problem.suits_blas:  # else others' time is in `seconds`
            copying = meter.bytes_to_device + meter.bytes_from_device
            hidden = seconds < TOLERANCE * max(
                multiplying, copying / machine.host.packing_bytes_per_second
            )
            expected = _link_seconds(machine.host, device, plan)
            changed |= self._note(name, _LINK, problem, seconds, expected, hidden)
        return changed

    def pardon(self, engine: str, problem: Problem) -> bool:
        """Take the engine to be no slower on larger problems than it has just been on this one."""
        arithmetic, link = (self._of(engine, stage, problem) for stage in (_ARITHMETIC, _LINK))
        return arithmetic.pardon(_octave(problem)) | link.pardon(_octave(problem))

    def _note(
        self,
        engine: str,
        stage: str,
        problem: Problem,
        took: float,
        due: float,
        hidden: bool = False,
    ) -> bool:
        """A stage that is `hidden` behind others, or behind latency, took that long at most."""
        correction, octave = self._of(engine, stage, problem), _octave(problem)
        if not (took > 0 and is_bulky(problem)):
            return False
        if (hidden or took < BRIEF_SECONDS) and took > due * correction.at(octave) / TOLERANCE:
            return False
        return correction.note(octave, took / due)

    def _of(self, engine: str, stage: str, problem: Problem) -> Correction:
        key = engine, stage, problem.real_dtype
        return self._all.get(key) or self._all.setdefault(key, Correction(lenient=engine == BLAS))


def is_bulky(problem: Problem) -> bool:
    """Whether each entry is used so often that arithmetic, not memory, sets the pace."""
    m, n, k = problem.m, problem.n, problem.k
    return m * n * k >= 32 * (m * n + m * k + n * k)


def _octave(problem: Problem) -> int:
    return round(math.log2(max(problem.m * problem.n * problem.k, 1)) / 3)


def _link_seconds(host: HostProfile, device: Accelerator, plan: Plan) -> float:
    """What the pipeline would take, if arithmetic and the host's copying took next to nothing."""
    problem, blocking = plan.problem, plan.tiling.blockings[device.name]
    host = replace(host, packing_bytes_per_second=host.packing_bytes_per_second / _NEXT_TO_NOTHING)
    device, whole = (
        _slowed_device(device, _NEXT_TO_NOTHING, 1),
        cost.Share.of(problem, blocking.shape, 1, 1),
    )
    return cost.on_device(host, problem, device, blocking, whole).seconds


def _slowed_host(host: HostProfile, factor: float) -> HostProfile:
    if factor == 1:
        return host
    single, double = scaled(host.float32_blas, 1 / factor), scaled(host.float64_blas, 1 / factor)
    return replace(host, float32_blas=single, float64_blas=double)


def _slowed_device(device: Accelerator, arithmetic: float, traffic: float) -> Accelerator:
    if arithmetic == traffic == 1:
        return device
    link = device.profile.link
    link = replace(
        link,
        upload_bytes_per_second=link.upload_bytes_per_second / traffic,
        download_bytes_per_second=link.download_bytes_per_second / traffic,
        call_seconds=link.call_seconds * traffic,
        launch_seconds=link.launch_seconds * traffic,
    )
    kernels = tuple(
        replace(x, rates=scaled(x.rates, 1 / arithmetic)) for x in device.profile.kernels
    )
    return replace(device, profile=replace(device.profile, link=link, kernels=kernels))
