"""The one rule by which a product of arrays that BLAS can read needs no plan."""

from __future__ import annotations

import functools
import math

import numpy as np

from hetmm.operands.delegation import TINY_VOLUME
from hetmm.planning import planner
from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.runtime.comparison import Comparison
from hetmm.runtime.corrections import BRIEF_SECONDS, TOLERANCE
from hetmm.runtime.options import Options
from hetmm.runtime.plans import MOST_REMEMBERED, ON_HOST, Plans, Restriction

UNPLANNED_SECONDS = 0.1
"""The longest product that skips planning."""


class NumpyRule:
    def __init__(self, options: Options, plans: Plans) -> None:
        binding = (options.k0, options.k1, options.recursion_point, options.profile)
        watched = options.progress or options.trace or options.winograd not in (0, "auto")
        self._plans, self._may_skip = plans, options.use_cpu and not watched
        unbound = self._may_skip and binding == (None,) * len(binding)
        self._volume = TINY_VOLUME if unbound else 0
        self._version: int | None = None
        self.shapes: dict[tuple[int, int, int, np.dtype], str | Comparison] = {}
        """Those whose plan has proved to be one call of BLAS, and why it is."""

    def holds(self, m: int, n: int, k: int, dtype: np.dtype, count: int = 1) -> bool:
        return count * m * n * k < self._volume or (count == 1 and (m, n, k, dtype) in self.shapes)

    def note(self, plan: Plan, why: str | Comparison) -> None:
        """BLAS is to have this problem. If its plan is one call, NumPy gets the next directly."""
        problem, blocking = plan.problem, plan.tiling.blockings[BLAS]
        one_call = blocking.shape.entries * blocking.depth >= problem.m * problem.n * problem.k
        suits = problem.suits_blas and problem.floating and problem.count == 1
        suits = suits and not (problem.symmetric or problem.left.kept or problem.right.kept)
        if self._may_skip and one_call and suits and not (blocking.levels or plan.machine.pinned):
            if len(self.shapes) >= MOST_REMEMBERED:
                self.shapes = {}
            self.shapes[problem.m, problem.n, problem.k, np.dtype(problem.dtype)] = why

    def reset(self) -> None:
        self._volume, self._version, self.shapes = min(self._volume, TINY_VOLUME), None, {}

    def revise(self, version: int, devices: Restriction | None) -> None:
        """Once for each version of the engines: up to the first cube worth trying on the devices.

        No other shape of that volume does better on them.
        """
        if version == self._version or not self._may_skip or self._plans.machine(ON_HOST).pinned:
            return
        self.shapes, volume = {}, math.inf
        for dtype in np.dtype("float32"), np.dtype("float64"):
            size = round(TINY_VOLUME ** (1 / 3))
            while size**3 < volume and self._stays(plain(*[size * 5 // 4] * 3, dtype), devices):
                size = size * 5 // 4
            volume = min(volume, size**3)
        self._volume, self._version = int(volume), version

    def _stays(self, cube: Problem, devices: Restriction | None) -> bool:
        on_host = planner.plan(self._plans.corrected(cube, ON_HOST), cube).predicted_seconds
        if on_host > UNPLANNED_SECONDS or devices is None:
            return on_host <= UNPLANNED_SECONDS
        machine = self._plans.corrected(cube, devices._replace(use_cpu=False))
        within = on_host * (TOLERANCE if on_host > BRIEF_SECONDS else 1)
        best = (kernels[0] for x in machine.accelerators if (kernels := x.kernels(cube)))
        if cube.flops > within * sum(kernel.rates[-1].flops_per_second for kernel in best):
            return True  # which spares planning for a slow device
        return planner.plan(machine, cube).predicted_seconds > within


@functools.lru_cache(MOST_REMEMBERED)
def plain(m: int, n: int, k: int, dtype: np.dtype) -> Problem:
    return Problem(m, n, k, dtype.name, dtype.itemsize)
