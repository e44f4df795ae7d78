"""Times the rungs, warm, on the same inputs, and checks every answer."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from experiments.ladder.rungs import LADDER, Settings
from experiments.records import Row
from experiments.stopwatch import Stopwatch, Timing, outcome
from hetmm.tuning.benchmark import CheckedProduct, Shape, let_blas_rest

_SLOW_SECONDS = 0.25  # a rung that takes longer is timed only once after its warm-up


@dataclass(frozen=True)
class Climb:
    routines: Sequence[str]
    device: int | None
    size: int
    device_size: int
    """A second size, for BLAS and the device rungs; 0 for none."""
    knobs: Mapping[str, Sequence[int]]
    """The values to try for each of `Rung.knob`."""
    dtype: str
    repeats: int

    def rows(self) -> Iterator[Row]:
        yield from self._at(self.size, self.routines)
        fast = [name for name in self.routines if LADDER[name].on_device or name == "blas"]
        if fast and self.device_size not in (0, self.size):
            yield from self._at(self.device_size, fast)

    def _at(self, n: int, names: Sequence[str]) -> Iterator[Row]:
        product = CheckedProduct.gaussian(Shape(n, n, n, self.dtype))
        for name in names:
            knob = LADDER[name].knob
            for tuning in [{knob: value} for value in self.knobs[knob]] if knob else [{}]:
                settings = Settings(self.device, **tuning)
                timing = outcome(product.shape, self._time, product, name, settings)
                label = " ".join(map(str, (name, *tuning.values())))
                print(f"  n = {n:<7}{label:<20}{timing}", flush=True)
                yield {"rung": name, **tuning, "n": n, "dtype": self.dtype, **timing.as_json()}

    def _time(self, product: CheckedProduct, name: str, settings: Settings) -> Timing:
        routine, kernel_runs = LADDER[name].build(settings), []

        def multiply() -> np.ndarray:
            kernel_runs.append(routine(product.a, product.b, product.out))
            return product.out

        timing = Stopwatch(self.repeats, _SLOW_SECONDS).time(product, multiply)
        if not LADDER[name].on_device:
            let_blas_rest()  # numba's threads spin too
            return timing
        kernel_seconds = statistics.median(filter(None, kernel_runs[1:]))
        return timing.noting(
            "", kernel_seconds=kernel_seconds, device=settings.chosen_device().name
        )
