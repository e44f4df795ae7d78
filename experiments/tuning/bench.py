"""What the tuning experiments share: warm schedulers, inputs, and one fair way to compare."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import hetmm
from experiments.records import Record, Row
from experiments.stopwatch import Missing, Timing
from hetmm.planning.machine import BLAS
from hetmm.tuning.benchmark import CheckedProduct, Shape, let_blas_rest
from hetmm.tuning.output import format_engines

_SHORTEST_RUN_SECONDS = 0.005  # a briefer product is timed several at a go
_HOPELESS = 2  # a variant this many times slower than the best gets only `_FEWEST_ROUNDS`
_FEWEST_ROUNDS = 2


@dataclass(frozen=True)
class Variant:
    """One way to compute a product, with what is to be recorded beside its time."""

    multiply: Callable[[], np.ndarray]
    on_blas: bool
    on_device: bool
    details: Row = field(default_factory=dict)
    ran_on: Callable[[], str] = str

    @classmethod
    def planned(
        cls, scheduler: hetmm.Scheduler, product: CheckedProduct, **details: Any
    ) -> Variant:
        """A warm scheduler, which runs what it plans."""
        plan = scheduler.plan(product.shape.m, product.shape.n, product.shape.k)
        engines = {name for leaf in plan.leaves for name in leaf.engines}
        return cls(
            lambda: scheduler.matmul(product.a, product.b, product.out),
            on_blas=BLAS in engines,
            on_device=engines != {BLAS},
            details={
                "predicted_seconds": plan.predicted_seconds,
                "leaves": len(plan.leaves),
                **details,
            },
            ran_on=lambda: format_engines(scheduler.report),
        )


class Bench(ExitStack):
    """Keeps schedulers and square products for the next experiment, since both are slow to make."""

    def __init__(self, named: list[int] | None, scale: float, rounds: int, profile: str) -> None:
        super().__init__()
        self.named_devices = named
        """As the user gave them; None for the default."""
        self.scale, self.rounds, self.profile = scale, rounds, profile
        self._schedulers: dict[str, hetmm.Scheduler] = {}
        self._squares: dict[int, CheckedProduct] = {}
        self._blas_is_spinning = False

    @property
    def devices(self) -> list[int]:
        present = [x.index for x in hetmm.devices() if x.kind != "cpu" and not x.simulated]
        chosen = present if self.named_devices is None else self.named_devices
        if not chosen:
            raise Missing("there is no GPU; name another OpenCL device with --devices")
        return chosen

    @property
    def several_devices(self) -> list[int]:
        """The devices, or the only one twice."""
        return self.devices if len(self.devices) > 1 else 2 * self.devices

    def size(self, full: int) -> int:
        return max(2, round(full * self.scale))

    def square(self, full: int) -> CheckedProduct:
        n = self.size(full)
        if n not in self._squares:
            product = CheckedProduct.gaussian(Shape(n, n, n))
            # An `out` that owns its memory, as most callers' do: a view takes a longer path.
            self._squares[n] = replace(product, out=np.empty_like(product.out))
        return self._squares[n]

    def scheduler(self, devices: list[int], *, copy: int = 0, **options: Any) -> hetmm.Scheduler:
        """A warm one. Equal arguments give the same one, so `copy` is the way to get another."""
        key = repr((devices, copy, sorted(x for x in options.items() if x[1] is not None)))
        if key not in self._schedulers:
            self._schedulers[key] = self.enter_context(hetmm.Scheduler(devices, **options))
            self._schedulers[key].warm()
        return self._schedulers[key]

    def compare(
        self, product: CheckedProduct, variants: Mapping[str, Variant], least_seconds: float = 0
    ) -> Iterator[Row]:
        """A row for each variant. They take turns, so that the machine's drift falls on all.

        Those that use only BLAS run in a group of their own, since its threads spin for a while
        after a product. A group gets more rounds until it has lasted `least_seconds`.
        """
        for on_device in (True, False):
            if group := {name: x for name, x in variants.items() if x.on_device == on_device}:
                yield from self._take_turns(product, group, least_seconds * self.scale)

    def _take_turns(
        self, product: CheckedProduct, variants: Mapping[str, Variant], least_seconds: float
    ) -> Iterator[Row]:
        warm_ups = {name: self._run(product, variant, 1) for name, variant in variants.items()}
        errors = {name: error for name, (_, error) in warm_ups.items()}
        calls = math.ceil(_SHORTEST_RUN_SECONDS / min(first for first, _ in warm_ups.values()))
        runs: dict[str, list[float]] = {name: [] for name in variants}
        running, finished, deadline = list(variants), 0, time.perf_counter() + least_seconds
        while finished < self.rounds or time.perf_counter() < deadline:
            for name in running:
                seconds, error = self._run(product, variants[name], calls)
                runs[name].append(seconds)
                errors[name] = max(errors[name], error)
            finished += 1
            # A machine's slow moment can cover the first rounds of brief calls.
            if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline - least_seconds / 2:
                best = min(map(statistics.median, runs.values()))
                running = [name for name in running if min(runs[name]) <= _HOPELESS * best]

        shape = product.shape
        for name, variant in variants.items():
            status = "ok" if errors[name] <= shape.tolerance else "wrong"
            times, first = tuple(runs[name]), warm_ups[name][0]
            timing = Timing(shape, status, times, errors[name], first, variant.ran_on())
            print(f"  {shape!s:<19}{name:<37}{timing}", flush=True)
            sizes = {"m": shape.m, "n": shape.n, "k": shape.k}
            yield {"series": name, **sizes, **variant.details, **timing.as_json()}

    def _run(self, product: CheckedProduct, variant: Variant, calls: int) -> tuple[float, float]:
        """The seconds of one call, and the error of the last."""
        if variant.on_device and self._blas_is_spinning:
            let_blas_rest()
            variant.multiply()  # the device has rested too
        self._blas_is_spinning = variant.on_blas
        seconds, error = product.attempt(lambda: [variant.multiply() for _ in range(calls)][-1])
        return seconds / calls, error


def describe(devices: list[int]) -> Row:
    """The row that says what an experiment ran on."""
    names = [hetmm.devices()[index].name for index in devices]
    if len(set(devices)) == 1 < len(devices):
        return {"devices": f"one {names[0]} named twice, which the model takes for two devices"}
    return {"devices": " + ".join(names) or "no device"}


def caption(record: Record) -> str:
    return (
        f"Measured on {record.distinct('devices')[0]}.\nHost: {record.host}. float32, host to host."
    )
