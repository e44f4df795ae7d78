"""Time the real scheduler and runtime as they balance engines of uneven, changing speed.

The engines are STAND-INS, not hardware: each computes its tiles with NumPy, then sleeps until a
device of its pace would have finished. So the figures measure the planner, the balancer and the
runtime's overhead, and say nothing about any GPU. Every answer is checked.

    python -m experiments.stand_ins
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import threadpoolctl

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import hetmm
from experiments.command import Parser
from experiments.records import RESULTS
from hetmm.engines import hardware
from hetmm.engines.protocol import Work
from hetmm.host import processor
from hetmm.host.copier import Copier
from hetmm.profiles.kernels import PORTABLE
from hetmm.profiles.schema import DeviceProfile, KernelProfile, Link, Profile, Rate

N = 2048
UNIT_FLOPS_PER_SECOND = 0.5e9
"""A speed of 1: so slow that one core computes for all the stand-ins with time to spare."""
UNIT_SECONDS = 2 * N**3 / UNIT_FLOPS_PER_SECOND

_MEMORY_BYTES = 1 << 30
_LINK = Link(10e9, 10e9, call_seconds=1e-3, launch_seconds=1e-4, startup_seconds=1e-3)


@dataclass(frozen=True)
class Case:
    name: str
    believed: tuple[float, ...]
    """The speeds in the profile."""
    speeds: tuple[float, ...]
    later_speeds: tuple[float, ...]
    """From half of the time that `speeds` would need."""
    reference: str
    reference_seconds: float


CASES = (
    Case("speeds 1:3:8", (1, 3, 8), (1, 3, 8), (1, 3, 8), "ideal", UNIT_SECONDS / 12),
    Case(
        "the fastest slows to a quarter midway",
        *((1, 3, 8), (1, 3, 8), (1, 3, 2)),
        *("ideal", UNIT_SECONDS / 2 / 12 + UNIT_SECONDS / 2 / 6),
    ),
    Case(
        "one of two is 20 times slower than believed",
        *((8, 8), (8, 0.4), (8, 0.4)),
        *("the fast one alone", UNIT_SECONDS / 8),
    ),
)


class StandIn:
    """An `Engine` whose every step takes as long as its pace says."""

    kind = "stand-in"

    def __init__(self, name: str, case: Case, index: int, profile: DeviceProfile) -> None:
        self.name, self.profile = name, profile
        self._speeds = case.speeds[index], case.later_speeds[index]
        self._change_seconds = UNIT_SECONDS / sum(case.speeds) / 2

    def warm(self, dtype: np.dtype, kernel: str, warnings: list[str]) -> str:
        return kernel

    def verify(self, dtype: np.dtype) -> None:
        pass

    def reserve(self, up_bytes: int, down_bytes: int) -> None:
        pass

    def is_warm(self, work: Work) -> bool:
        return True

    def run(self, work: Work) -> None:
        (product,), change = work.products, time.perf_counter() + self._change_seconds
        for task in work.tasks():
            if task is None:
                time.sleep(1e-3)
                continue
            due = time.perf_counter()
            totals = {tile: np.zeros(tile.shape, product.sink.dtype) for tile in task.tiles}
            for step in task.steps(work.lane.blockings[0].depth):
                for tile, total in totals.items():
                    work.check()
                    left = product.left.read(tile.items, tile.rows, step)
                    right = product.right.read(tile.items, tile.columns, step)
                    total += left @ right.swapaxes(1, 2)
                    flops = 2 * total.size * len(step)
                    due = self._finish_time(due, flops / UNIT_FLOPS_PER_SECOND, change)
                    time.sleep(max(0.0, due - time.perf_counter()))
                    work.meter.multiplied(flops)
            for tile, total in totals.items():
                work.write(product.sink.write, tile, total, Copier())
                work.committed(tile, tile.lines)

    def can_repeat(self, signature: object) -> bool:
        return False

    def tidy(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _finish_time(self, start: float, unit_seconds: float, change: float) -> float:
        early = min(unit_seconds, max(0.0, change - start) * self._speeds[0])
        return start + early / self._speeds[0] + (unit_seconds - early) / self._speeds[1]


def main(argv: Sequence[str]) -> None:
    parser = Parser("experiments.stand_ins", __doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median run counts")
    parser.add_output("--json", RESULTS / "stand_ins.json", "FILE", "the data")
    arguments = parser.parse_args(argv)

    a, b = np.random.default_rng(0).integers(-3, 4, (2, N, N)).astype("float32")
    print(f"Paced stand-in engines, not hardware; the real scheduler and runtime; n={N}.")
    results = []
    for case in CASES:
        with threadpoolctl.threadpool_limits(1, "blas"):
            reports = [_multiply(case, a, b) for _ in range(arguments.repeats)]
        results.append(result := _summary(case, reports))
        print(
            f"{case.name}: {result['seconds']:.2f} s, {result['ratio']:.2f} × {case.reference}; "
            f"shares {result['shares']}"
        )
    record = {
        "engines": "paced stand-ins, not hardware",
        "command": parser.command(argv),
        "host": {"cpu": processor.name(), "cores": processor.cores()},
        "n": N,
        "unit_flops_per_second": UNIT_FLOPS_PER_SECOND,
        "cases": results,
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(record, indent=1) + "\n")


def _multiply(case: Case, a: np.ndarray, b: np.ndarray) -> hetmm.Report:
    """One checked product on new engines."""
    devices = [_device(index) for index in range(len(case.speeds))]
    profiles = tuple(map(_device_profile, devices, case.believed))

    def open_engine(name: str, device: hetmm.Device, profile: DeviceProfile, *_: object) -> StandIn:
        return StandIn(name, case, device.index, profile)

    options: dict[str, Any] = {"profile": Profile("stand-ins", "made up", devices=profiles)}
    with (
        mock.patch.multiple(hardware, devices=lambda: devices, open_engine=open_engine),
        hetmm.Scheduler(range(len(devices)), use_cpu=False, k1=0, **options) as scheduler,
    ):
        scheduler.warm()
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
        return scheduler.report


def _summary(case: Case, reports: Sequence[hetmm.Report]) -> dict[str, Any]:
    seconds = statistics.median_low(report.seconds for report in reports)
    median = next(report for report in reports if report.seconds == seconds)
    engines = sorted(median.engines, key=lambda engine: engine.name)
    return asdict(case) | {
        "reference_seconds": round(case.reference_seconds, 3),
        "seconds": round(seconds, 3),
        "all_seconds": [round(report.seconds, 3) for report in reports],
        "ratio": round(seconds / case.reference_seconds, 3),
        "shares": [round(engine.flops / (2 * N**3), 3) for engine in engines],
    }


def _device(index: int) -> hetmm.Device:
    return hetmm.Device(
        *(index, f"stand-in {index}", "gpu", _MEMORY_BYTES, _MEMORY_BYTES),
        platform="none",
        vendor="none",
        driver="",
        compute_units=1,
        clock_megahertz=1,
        fp64=False,
        shares_host_memory=False,
        flushes_subnormals=False,
        simulated=True,
        kernels={"float32": (PORTABLE,)},
    )


def _device_profile(device: hetmm.Device, speed: float) -> DeviceProfile:
    kernel = KernelProfile(PORTABLE, "float32", (Rate(64, speed * UNIT_FLOPS_PER_SECOND),))
    return DeviceProfile(device.name, "gpu", _MEMORY_BYTES, _MEMORY_BYTES, False, _LINK, (kernel,))


if __name__ == "__main__":
    main(sys.argv[1:])
