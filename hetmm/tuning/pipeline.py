"""Fits the cost model's latencies to whole products, host to host, and times start-up."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import hetmm
from hetmm.device import Device
from hetmm.planning import cost
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.profiles import DeviceProfile, HostProfile, Link, Profile
from hetmm.tuning import timing

# Sizes, and the recursion points that cut them into few launches or many.
_TRIALS = ((64, None), (256, None), (256, 64), (512, 128), (1024, None), (2048, None), (4096, None))
_LONGEST_TRIAL_SECONDS = 0.3
_TIMED_START = """
import sys, time, hetmm
start = time.perf_counter()
hetmm.Scheduler(devices=[int(sys.argv[1])]).warm()
print(time.perf_counter() - start)
"""


def fit(host: HostProfile, device: Device, profile: DeviceProfile) -> DeviceProfile:
    """The profile, with the latencies that best explain some real products."""
    runs = _time_products(Profile("draft", "", host, (profile,)), device)

    def misfit(link: Link) -> float:
        return sum(math.log(_predict(plan, link) / seconds) ** 2 for plan, seconds in runs)

    latencies = itertools.product(np.geomspace(2e-5, 2e-2, 40), np.geomspace(2e-6, 2e-3, 40))
    links = (
        replace(profile.link, call_seconds=timing.rounded(x), launch_seconds=timing.rounded(y))
        for x, y in latencies
    )
    link = min(links, key=misfit)
    startup = _startup_seconds(device) or link.startup_seconds
    return replace(profile, link=replace(link, startup_seconds=timing.rounded(startup)))


def _time_products(draft: Profile, device: Device) -> list[tuple[Blueprint, float]]:
    runs = []
    for n, recursion_point in _TRIALS:
        options = {"use_cpu": False, "recursion_point": recursion_point, "profile": draft}
        with hetmm.Scheduler([device.index], **options) as scheduler:  # type: ignore[arg-type]
            blueprint = scheduler.plan(n, n, n)._blueprint
            if blueprint and (not runs or blueprint.tiling.seconds < _LONGEST_TRIAL_SECONDS):
                runs.append((blueprint, _time_product(scheduler, n)))
    return runs


def _time_product(scheduler: hetmm.Scheduler, n: int) -> float:
    a, b, out = np.random.default_rng(0).random((3, n, n), np.float32)
    return timing.median_seconds(lambda: scheduler.matmul(a, b, out), _LONGEST_TRIAL_SECONDS)


def _predict(blueprint: Blueprint, link: Link) -> float:
    """The time of the same tiles over another link."""
    problem, host, (engine,) = (
        blueprint.problem,
        blueprint.machine.host,
        blueprint.machine.accelerators,
    )
    engine = replace(engine, profile=replace(engine.profile, link=link))
    blocking = blueprint.tiling.blockings[engine.name]
    share = cost.Share.of(problem, blocking.shape, 1, 1)
    return cost.together(host, [cost.on_device(host, problem, engine, blocking, share)])


def _startup_seconds(device: Device) -> float | None:
    """Timed in a new process, since most of it is imports and the driver's own start."""
    path = [str(Path(hetmm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-c", _TIMED_START, str(device.index)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    try:
        return float(subprocess.check_output(command, env=environment, timeout=120).split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
