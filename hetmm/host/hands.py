"""Copying and converting blocks with NumPy, a slab at a time so that temporaries stay small."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from hetmm.host.threads import Team

_SLAB_BYTES = 1 << 20

Step = Callable[[np.ndarray, np.ndarray], None]


class Hands:
    """Works on the calling thread, or on a team's. Blocks are 3-D: planes of lines of entries."""

    def __init__(self, team: Team | None = None) -> None:
        self._team = team

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        self.apply(_convert, target, source)

    def apply(self, step: Step, target: np.ndarray, source: np.ndarray) -> None:
        """Call `step(target, source)` on matching slabs of the two."""
        axis = 0 if len(target) > target.shape[1] else 1
        count = max(1, min(target.shape[axis], math.ceil(target.nbytes / _SLAB_BYTES)))
        if count == 1:
            step(target, source)
            return
        slabs = list(zip(*(np.array_split(x, count, axis) for x in (target, source)), strict=True))
        if self._team:
            self._team.each(step, slabs)
        else:
            for slab in slabs:
                step(*slab)


def _convert(target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # a float16 result may overflow, as it may in any engine
        np.copyto(target, source, casting="unsafe")
