"""Plays a program's products through the real router, on a machine that exists only as rates.

The router is told one machine, and times come from the cost model of another: the true one.
"""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from machines import machine

import hetmm
from hetmm.engines.protocol import MULTIPLY, Meter
from hetmm.planning import cost, planner
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.profiles import files
from hetmm.profiles.schema import Rate, rate_at
from hetmm.runtime.corrections import BRIEF_SECONDS
from hetmm.runtime.engines import Engines
from hetmm.runtime.report import TOO_BRIEF
from hetmm.runtime.routing import Router
from hetmm.scheduler import session_of

_H100 = files.find("nvidia-h100")
H100 = machine(*_H100.devices, on=_H100.host, blas_accumulates=True)
GPU = H100.accelerators[0].name
START_SECONDS = 0.6


def cube(n, dtype="float32"):
    return Problem(n, n, n, dtype, np.dtype(dtype).itemsize)


def faster(given, blas=1, kernels=1, link=1, only=None):
    """The machine with parts of it so many times faster. `only` names one device."""

    def scaled(rates, factor):
        return tuple(Rate(x.size, x.flops_per_second * factor) for x in rates)

    def device(each):
        old = each.profile.link
        new = replace(
            old,
            upload_bytes_per_second=old.upload_bytes_per_second * link,
            download_bytes_per_second=old.download_bytes_per_second * link,
            call_seconds=old.call_seconds / link,
            launch_seconds=old.launch_seconds / link,
        )
        rows = tuple(replace(x, rates=scaled(x.rates, kernels)) for x in each.profile.kernels)
        return replace(each, profile=replace(each.profile, link=new, kernels=rows))

    host = given.host
    single, double = scaled(host.float32_blas, blas), scaled(host.float64_blas, blas)
    devices = tuple(device(x) if only in (None, x.name) else x for x in given.accelerators)
    host = replace(host, float32_blas=single, float64_blas=double)
    return replace(given, host=host, accelerators=devices)


class Program:
    def __init__(self, believed=H100, true=H100, noise=0.0, cached=False, **options):
        """Each time is longer by a random part of `noise`."""
        self.true, self.now, self.listed = true, 0.0, False
        self.cached = cached
        self.plans, self.reason, self.probe_seconds = [], None, 0.0
        self._noise, self._random = noise, random.Random(0)
        rules = {x: options[x] for x in ("use_cpu", "k0", "k1") if x in options}
        self._believed = replace(believed, **rules)
        self.host_only = replace(self._believed, accelerators=())
        self.estimated_host = faster(true, blas=0.7).host
        self.devices = {each.name: None for each in believed.accelerators}
        self.engines = _Engines(self)
        self.engines.starter = _Starter(self)
        given = session_of(hetmm.Scheduler(**options)).options
        self.router = Router(given, self, self.engines, self._probe)

    @property
    def machine(self):
        self.listed = True
        return self._believed

    def warm(self):
        self.router.wait_for_devices()
        for dtype in "float32", "float64":
            self.engines.make_ready(dtype)
        return self

    def multiply(self, problem, slowed=1.0):
        """As `Scheduler.matmul` goes about it. Returns the seconds, with those of any probes."""
        self.engines.starter.catch_up()
        start, shape = self.now, (problem.m, problem.n, problem.k, np.dtype(problem.dtype))
        if self.router.leaves_to_numpy(*shape):
            self.plans.append(None)
            _, seconds = self._run(
                planner.plan(replace(self.true, accelerators=()), problem), slowed
            )
            self.ran_on, self.reason = (BLAS,), TOO_BRIEF
            if seconds > BRIEF_SECONDS:
                self.reason = str(self.router.ran_on_numpy(*shape, seconds))
        else:
            route = self.router.route(problem)
            self.plans.append(route.prepared)
            self.ran_on, self.reason = route.prepared.plan.engines, str(route.reason)
            self.router.ran(route, *self._run(route.prepared.plan, slowed))
        return self.now - start

    def best_seconds(self, problem):
        """The better of BLAS and the devices, planned with the true rates."""
        sides = replace(self.true, accelerators=()), replace(self.true, use_cpu=False)
        return min(planner.plan(side, problem).predicted_seconds for side in sides)

    def _probe(self, prepared):
        plan = prepared.plan
        meters, seconds = self._run(replace(plan, tiling=replace(plan.tiling, direct=False)))
        self.probe_seconds += seconds
        return meters, seconds

    def _run(self, plan, slowed=1.0):
        """Each engine keeps its planned share, so nothing here hides a bad plan."""
        problem, tiling, host = plan.problem, plan.tiling, self.true.host
        slowed *= 1 + self._noise * self._random.random()
        meters, costs = [], []
        for name, blocking in tiling.blockings.items():
            part = tiling.speeds[name] / sum(tiling.speeds.values())
            meters.append(meter := Meter(name, "virtual", tracing=False))
            meter.flops = int(problem.flops * part)
            if name == BLAS:
                beside = cost.beside_devices(host, problem, blocking, part)
                costs.append(cost.on_blas(host, problem, blocking) if part == 1 else beside)
                meter.seconds[MULTIPLY] = costs[-1].seconds * slowed
                continue
            device = next(each for each in self.true.accelerators if each.name == name)
            share = cost.Share.of(problem, tiling.shape, part, tiling.parts)
            costs.append(cost.on_device(host, problem, device, blocking, share, tiling.direct))
            kernel = next(each for each in device.kernels(problem) if each.name == blocking.kernel)
            rate = rate_at(kernel.rates, tiling.shape.entries**0.5)
            meter.seconds[MULTIPLY] = meter.flops / rate * slowed
            meter.bytes_to_device = (problem.m + problem.n) * problem.k * problem.itemsize * part
            meter.bytes_from_device = problem.m * problem.n * problem.itemsize * part
        seconds = cost.together(host, costs) * slowed
        self.now += seconds
        return meters, seconds


class _Engines(Engines):
    def warm(self, plan):
        cold = plan.engines != (BLAS,) and not self.ready_kernels(plan.problem.dtype)
        if cold:
            self.inventory.now += START_SECONDS
            self.make_ready(plan.problem.dtype)
        return cold

    def make_ready(self, dtype):
        for device in self.inventory.machine.accelerators:
            engine = SimpleNamespace(name=device.name, profile=device.profile)
            self.started[device.name] = engine
            for kernel in device.profile.kernels:
                self.note_ready(engine, dtype, kernel.name)


class _Starter:
    def __init__(self, program):
        self.listed, self._program, self._due, self._asked = False, program, {}, set()

    @property
    def busy(self):
        return bool(self._due)

    def has_cached_anything(self):
        return self._program.cached

    def is_cached(self, *_):
        return self._program.cached

    def was_asked(self, problem):
        return (problem and problem.dtype) in self._asked

    def start(self, engines, problem):
        dtype = problem and problem.dtype
        if dtype not in self._asked and not engines.ready_kernels(dtype):
            self._due[dtype] = self._program.now + START_SECONDS
        self._asked.add(dtype)

    def catch_up(self):
        for dtype in [x for x, due in self._due.items() if due <= self._program.now]:
            del self._due[dtype]
            self.listed = bool(self._program.machine)
            if dtype:
                self._program.engines.make_ready(dtype)
            self._program.engines.changed()
