"""Fits the cost model's latencies to whole products, host to host, and times start-up."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import hetmm
from hetmm.planning import cost
from hetmm.planning.plan import Plan
from hetmm.profiles.rates import rounded
from hetmm.profiles.schema import Device, DeviceProfile, HostProfile, Link, Profile
from hetmm.tuning import timing

_TRIALS = {
    # As the planner would cut them. Copying bounds the oblong ones, so they tell its rate.
    None: (
        *((n, n, n) for n in (64, 256, 1024, 2048, 4096, 8192)),
        *((49152, 1024, 1024), (1024, 24576, 3072), (1536, 1536, 32768)),
    ),
    128: ((256, 256, 256), (512, 512, 512)),  # many launches
}
"""Each recursion point, and the m, n and k that are timed under it."""
_LONGEST_TRIAL_SECONDS = 0.3
_TIMED_START = """
import sys, time, hetmm
start = time.perf_counter()
hetmm.Scheduler(devices=[int(sys.argv[1])]).warm()
print(time.perf_counter() - start)
"""


def fit(
    host: HostProfile, device: Device, profile: DeviceProfile
) -> tuple[HostProfile, DeviceProfile]:
    """The profiles, with the figures that best explain some real products.

    The host packs more slowly while a device reads the same memory, so that rate is fitted too.
    """
    runs = _time_products(Profile("draft", "", host, (profile,)), device)

    def misfit(pair: tuple[HostProfile, Link]) -> float:
        return sum(math.log(_predict(plan, *pair) / seconds) ** 2 for plan, seconds in runs)

    hosts = [
        replace(host, packing_bytes_per_second=rounded(host.packing_bytes_per_second * x))
        for x in np.linspace(1.4, 0.5, 13)
    ]
    links = [
        replace(profile.link, call_seconds=rounded(x), launch_seconds=rounded(y))
        for x, y in itertools.product(np.geomspace(2e-5, 1e-2, 26), np.geomspace(5e-6, 1e-3, 26))
    ]
    host, link = min(itertools.product(hosts, links), key=misfit)
    startup = rounded(_startup_seconds(device) or link.startup_seconds)
    return host, replace(profile, link=replace(link, startup_seconds=startup))


def _time_products(draft: Profile, device: Device) -> list[tuple[Plan, float]]:
    runs: list[tuple[Plan, float]] = []
    for recursion_point, shapes in _TRIALS.items():
        options: Any = {"use_cpu": False, "recursion_point": recursion_point, "profile": draft}
        with hetmm.Scheduler([device.index], **options) as scheduler:
            for shape in shapes:
                plan = scheduler.plan(*shape)
                if not runs or plan.predicted_seconds < _LONGEST_TRIAL_SECONDS:
                    runs.append((plan, _time_product(scheduler, *shape)))
    return runs


def _time_product(scheduler: hetmm.Scheduler, m: int, n: int, k: int) -> float:
    noise = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    a, b, out = (np.tile(noise, (x // 64, y // 64)) for x, y in ((m, k), (k, n), (m, n)))
    for _ in range(2):  # the calls before the direct path takes over
        scheduler.matmul(a, b, out)
    return timing.median_seconds(lambda: scheduler.matmul(a, b, out), _LONGEST_TRIAL_SECONDS)


def _predict(plan: Plan, host: HostProfile, link: Link) -> float:
    """The time of the same tiles under other figures."""
    problem, (engine,) = plan.problem, plan.machine.accelerators
    engine = replace(engine, profile=replace(engine.profile, link=link))
    blocking = plan.tiling.blockings[engine.name]
    share = cost.Share.of(problem, blocking.shape, 1, 1)
    return cost.together(
        host, [cost.on_device(host, problem, engine, blocking, share, plan.tiling.direct)]
    )


def _startup_seconds(device: Device) -> float | None:
    """Timed in a new process, since most of it is imports and the driver's own start."""
    path = [str(Path(hetmm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-c", _TIMED_START, str(device.index)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    try:
        return float(subprocess.check_output(command, env=environment, timeout=120).split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
