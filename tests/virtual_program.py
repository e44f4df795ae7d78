"""Plays a program's products through the real router, on a machine that exists only as rates.

The router is told the shipped H100's profile, or a wrong one. Times come from `Truth`, which has
none of the planner's formulas.
"""

import random
from dataclasses import dataclass, replace

import numpy as np
from machines import machine

import hetmm
from hetmm.planning.machine import BLAS
from hetmm.profiles import files
from hetmm.profiles.rates import scaled
from hetmm.runtime import routing
from hetmm.runtime.plans import Plans
from hetmm.runtime.roster import Roster
from hetmm.runtime.starting import kind_of
from hetmm.scheduler import session_of

_H100 = files.find("nvidia-h100")
H100 = machine(*_H100.devices, on=_H100.host, blas_accumulates=True)
GPU = H100.accelerators[0].name
START_SECONDS, FIRST_START_SECONDS = 0.6, 12.0


@dataclass(frozen=True)
class Truth:
    """As measured beside an H100, in float32. float64 takes twice as long."""

    blas_flops_per_second: float = 1.2e12
    kernel_flops_per_second: float = 1.2e14
    link_bytes_per_second: float = 5e10
    call_seconds: float = 1.3e-4

    def seconds(self, on_devices, m, n, k, dtype):
        size = np.dtype(dtype).itemsize
        flops, size_bytes = m * n * k * size / 2, (m * k + k * n + m * n) * size
        if not on_devices:
            return 3e-5 + max(flops / self.blas_flops_per_second, size_bytes / 1e11)
        copying = size_bytes / self.link_bytes_per_second
        return self.call_seconds + max(copying, flops / self.kernel_flops_per_second)


REAL = Truth()
SLOW_GPU = Truth(kernel_flops_per_second=1e10)


def believing(blas=1, kernels=1):
    """The H100's profile, with parts of it so many times faster."""
    host, (card,) = H100.host, H100.accelerators
    single, double = scaled(host.float32_blas, blas), scaled(host.float64_blas, blas)
    rows = tuple(replace(x, rates=scaled(x.rates, kernels)) for x in card.profile.kernels)
    card = replace(card, profile=replace(card.profile, kernels=rows))
    host = replace(host, float32_blas=single, float64_blas=double)
    return replace(H100, host=host, accelerators=(card,))


class Program:
    """It stands in for the router's inventory and its starter."""

    def __init__(self, believed=H100, true=REAL, noise=0.0, cached=True, **options):
        """Each time is longer by a random part of `noise`."""
        self.true, self.now, self.listed, self.sides = true, 0.0, False, []
        self._noise, self._random, self._due, self._used = noise, random.Random(0), {}, set()
        self._start_seconds = START_SECONDS if cached else FIRST_START_SECONDS
        rules = {x: options[x] for x in ("use_cpu", "k0", "k1") if x in options}
        self._believed = replace(believed, **rules)
        self.host_only = replace(self._believed, accelerators=())
        self.devices = {each.name: None for each in believed.accelerators}
        self.roster, given = Roster(), session_of(hetmm.Scheduler(**options)).options
        self.router = routing.Router(given, Plans(given, self, self.roster), self)

    def warm(self):
        self.router.waits = True
        for dtype in "float32", "float64":
            self._make_ready(dtype)
        return self

    def multiply(self, m, n=None, k=None, dtype="float32", slowed=1.0):
        """As `Scheduler.matmul` goes about it. Returns the seconds, with any wait for a start."""
        start, sizes, dtype = self.now, (m, n or m, k or m), np.dtype(dtype)
        for problem in [x for x, due in self._due.items() if due <= self.now]:
            del self._due[problem]
            self.roster.starts[kind_of(problem)] = False
            self._make_ready(problem.dtype)
        choice = None
        if np.prod(sizes) >= self.router.brief_volumes[dtype]:
            choice = self.router.choose(routing.product(), dtype, (*sizes, 1))
        side = bool(choice and choice.on_devices)
        seconds = self.true.seconds(side, *sizes, dtype)
        if side and (kind := (dtype, *(x.bit_length() for x in sizes))) not in self._used:
            self._used.add(kind)
            seconds += 0.01  # to search for a tiling, and to allocate
        self.now += seconds * slowed * (1 + self._noise * self._random.random())
        if choice:
            self.router.observe(choice, self.now - start)
        self.sides.append(side)
        self.ran_on, self.reason = GPU if side else BLAS, str(choice)
        return self.now - start

    def times(self, count, *sizes, **options):
        return [self.multiply(*sizes, **options) for _ in range(count)]

    def best_seconds(self, n, dtype="float32"):
        return min(self.true.seconds(side, n, n, n, dtype) for side in (False, True))

    @property
    def machine(self):
        self.listed = True
        return self._believed

    def least_seconds(self):
        return 0.0 if self._start_seconds == START_SECONDS else self._start_seconds

    def seconds(self, plan):
        return self._start_seconds

    def wait_for(self, plan):
        if plan.engines != (BLAS,):
            self.now += self._start_seconds
            self._make_ready(plan.problem.dtype)

    def begin(self, problem):
        if kind_of(problem) not in self.roster.starts:
            self.roster.starts[kind_of(problem)] = True
            self._due[problem] = self.now + self._start_seconds
            self.roster.changed()

    def _make_ready(self, dtype):
        self.roster.changed()
        for device in self.machine.accelerators:
            for kernel in device.profile.kernels:
                self.roster.note_ready(device.name, dtype, kernel.name)
