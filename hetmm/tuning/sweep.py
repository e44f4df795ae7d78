"""Times calls under each value of one threshold, and under the cost model's own choice."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import hetmm
from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.runtime.factoring import is_for_devices, predicted_seconds
from hetmm.scheduler import session_of
from hetmm.tuning.benchmark import CheckedProduct, Row, Shape, let_blas_rest
from hetmm.tuning.operations import CheckedOperation, checked

LABELS = {"k0": "K0", "k1": "K1", "recursion_point": "recursion point"}
SIZES = {
    "k0": (128, 256, 384, 512, 768, 1024, 1536, 2048),
    "k1": (512, 1024, 2048, 3000, 4096, 6000, 8192),
    "recursion_point": (512, 1024, 2048, 4096, 8192),  # only the largest that is brief enough
}
_LONGEST_SECONDS = 1.0  # predicted, for a size that was not asked for
_DEPTHS = 4


class Sweep:
    """`options` are a Scheduler's. Arguments that cannot work raise ValueError here, at once."""

    def __init__(
        self,
        threshold: str,
        options: Mapping[str, Any],
        sizes: Sequence[tuple[int, int, int]] = (),
        values: Sequence[int] = (),
        dtypes: Sequence[str] = ("float32",),
        operation: str = "matmul",
    ) -> None:
        if operation != "matmul" and threshold != "k0":
            raise ValueError("only a sweep of k0 takes --operation")
        devices = session_of(hetmm.Scheduler(**options)).devices
        _check(threshold, options, devices, values, dtypes)
        self.threshold, self.devices = threshold, devices
        # BLAS would hide what the other two thresholds do, so it gets work only through K0.
        use_cpu = threshold == "k0" or "k0" in options
        self._options = {"use_cpu": use_cpu, **options, "devices": [x.index for x in devices]}
        sizes = sizes or self._usual_sizes(max(dtypes))
        self.shapes = [
            Shape(*x, t, False, operation)
            for t in dict.fromkeys(dtypes)
            for x in dict.fromkeys(sizes)
        ]
        self.values = sorted(set(values or self._usual_values()))

    def __len__(self) -> int:
        return len(self.shapes) * (len(self.values) + 1)

    def __iter__(self) -> Iterator[Row]:
        """A row for each shape and value. The value None, last, leaves the choice to the model.

        Values that give one plan share one timing. Only one scheduler is open at a time, so that
        each has all of the devices' memory.
        """
        for shape in self.shapes:
            problem, scores = checked(shape), dict[Hashable, Row]()
            for value in (*self.values, None):
                with self._scheduler(**{self.threshold: value}) as scheduler:
                    if isinstance(problem, CheckedProduct):
                        way: Hashable = scheduler.plan(shape.m, shape.n, shape.k, shape.dtype)
                    else:
                        way = None if value is None else leaf_size(shape) >= value
                    if way not in scores:
                        scores[way] = _score(scheduler, way, problem)
                yield shape.as_row() | {"value": value, **scores[way]}

    def heading(self) -> Row:
        """What is swept and where, with the threshold in force for squares of each type."""
        session = session_of(self._scheduler())
        found = {x: session.thresholds(x) for x in dict.fromkeys(x.dtype for x in self.shapes)}
        first = found[self.shapes[0].dtype]
        names = " + ".join(device.name for device in self.devices)
        if len({device.index for device in self.devices}) == 1 < len(self.devices):
            names = f"one {self.devices[0].name}, named {len(self.devices)} times"
        chosen = {dtype: getattr(each, self.threshold) for dtype, each in found.items()}
        if self.shapes[0].operation != "matmul" and "k0" not in first.pinned:
            gains = [x for x in self.shapes if is_for_devices(session, x.workload)]
            chosen = {
                t: min((leaf_size(x) for x in gains if x.dtype == t), default=None) for t in found
            }
        return {
            "threshold": self.threshold,
            "values": self.values,
            "devices": names,
            "options": self._options,
            "profile": first.profile,
            "pinned": self.threshold in first.pinned,
            "chosen": chosen,
        }

    def _scheduler(self, **changes: Any) -> hetmm.Scheduler:
        return hetmm.Scheduler(**self._options | changes)

    def _usual_sizes(self, dtype: str) -> list[tuple[int, int, int]]:
        forced = self._scheduler(use_cpu=False)
        sizes = [
            (n, n, n)
            for place, n in enumerate(SIZES[self.threshold])
            if place == 0 or forced.plan(n, n, n, dtype).predicted_seconds < _LONGEST_SECONDS
        ]
        return sizes[-1:] if self.threshold == "recursion_point" else sizes

    def _usual_values(self) -> list[int]:
        """A value for each depth of recursion, or for each place at which to divide the sizes."""
        if self.threshold == "recursion_point":
            longest = max(max(shape.m, shape.n, shape.k) for shape in self.shapes)
            return [math.ceil(longest / 2**depth) for depth in range(_DEPTHS)]
        sizes = [leaf_size(shape) for shape in self.shapes]
        return [*sizes, 2 * max(sizes)]


def leaf_size(shape: Shape) -> int:
    """The largest K0 or K1 that a leaf of this shape reaches."""
    volume = shape.volume
    nearest = round(volume ** (1 / 3))
    return nearest - (nearest**3 > volume)


def by_shape(rows: Sequence[Row]) -> dict[Shape, list[Row]]:
    groups: dict[Shape, list[Row]] = {}
    for row in rows:
        groups.setdefault(Shape.of(row), []).append(row)
    return groups


def slowdowns(rows: Sequence[Row], dtype: str) -> dict[int | None, float]:
    """Each value's time over the fastest's: the geometric mean, over the shapes that are done."""
    ratios: dict[int | None, list[float]] = {}
    for shape, group in by_shape(rows).items():
        if shape.dtype == dtype and group[-1]["value"] is None:
            fastest = min(row["seconds"] for row in group)
            for row in group:
                ratios.setdefault(row["value"], []).append(row["seconds"] / fastest)
    return {value: statistics.geometric_mean(each) for value, each in ratios.items()}


def _score(
    scheduler: hetmm.Scheduler, plan: Hashable, problem: CheckedProduct | CheckedOperation
) -> Row:
    session = session_of(scheduler)
    if not isinstance(plan, Plan) or plan.engines != (BLAS,):
        session.start(problem.shape.dtype)
    score = problem.score_on(scheduler)
    if isinstance(plan, Plan):
        leaves, engines, predicted = plan.cuts[-1].count, plan.engines, plan.predicted_seconds
    else:
        leaves, engines = 1, tuple(engine.name for engine in scheduler.report.engines)
        predicted = predicted_seconds(session, problem.shape.workload, engines != (BLAS,))
    if BLAS in engines:
        let_blas_rest()
    return {"leaves": leaves, "engines": engines, "predicted_seconds": predicted, **score}


def _check(
    threshold: str,
    options: Mapping[str, Any],
    devices: Sequence[hetmm.Device],
    values: Sequence[int],
    dtypes: Sequence[str],
) -> None:
    label = LABELS[threshold]
    if threshold in options:
        raise ValueError(f"{label} is what this sweep varies: give its values with --values")
    if threshold == "recursion_point" and 0 in values:
        raise ValueError("a recursion point must be at least 1")
    if threshold == "k0" and not options.get("use_cpu", True):
        raise ValueError(
            "K0 chooses between BLAS and the devices, so it has no effect with --no-cpu"
        )
    if not devices:
        raise ValueError("a sweep needs a device: name one from `hetmm probe` with --devices")
    if threshold == "k1" and len(devices) < 2:
        twice = f"{devices[0].index},{devices[0].index}"
        raise ValueError(f"K1 needs two devices; --devices {twice} makes two engines of one")
    if "float64" in dtypes and (lacking := [x.name for x in devices if not x.fp64]):
        raise ValueError(f"{lacking[0]} has no float64: leave it out with --devices")
