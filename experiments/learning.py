"""Time the scheduler with a missing or wrong profile, and with devices that have yet to start.

    wrong    with a profile that is 100 times wrong, against the better of forced and NumPy
    untuned  with no shipped profile, against that and against the shipped one
    cold     new processes, with empty caches and then with warm ones, against NumPy's

All use the first GPU, check their answers, and print `report.reason` beside each figure. A settled
time is the median of calls 6 to 14 of a new scheduler, and "mean" is their mean.

    python -m experiments.learning wrong untuned cold
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import hetmm
from experiments.command import ROOT, Parser, compile_as_installed
from experiments.records import RESULTS, Record, Row
from hetmm import units
from hetmm.profiles import files
from hetmm.profiles.schema import Profile, Rate
from hetmm.scheduler import session_of

_UNSETTLED_CALLS, _SETTLED_CALLS = 5, 9
_QUIET_SECONDS = (
    0.15  # for BLAS's threads to stop spinning, so that one case does not slow the next
)

_SCRIPT = """
import json, sys, time
import numpy as np
n = int(sys.argv[2])
a, b = np.full((n, n), 1.5), np.full((n, n), 2.0)
start = time.perf_counter()
if sys.argv[1] == "hetmm":
    import hetmm
    c = hetmm.matmul(a, b)
else:
    c = a @ b
seconds = time.perf_counter() - start
reason = hetmm.default_scheduler().report.reason if sys.argv[1] == "hetmm" else ""
right = bool((c[::7, ::5] == 3 * n).all())
print(json.dumps({"seconds": seconds, "reason": reason, "right": right}))
"""


class Case:
    """A square product of whole numbers, whose answer every engine gets exactly."""

    def __init__(self, n: int, dtype: str) -> None:
        self.n, self.dtype, random = n, dtype, np.random.default_rng(0)
        self._a, self._b = random.integers(-3, 4, (2, n, n), "int8").astype(dtype)
        self._c, self._rows = np.ones((n, n), dtype), slice(None, None, n // 7)
        self._expected = self._a[self._rows] @ self._b
        self.right = True

    def times(self, matmul: Callable[..., Any], count: int) -> list[float]:
        self._c[self._rows], seconds = -1, []
        for _ in range(count):
            start = time.perf_counter()
            matmul(self._a, self._b, self._c)
            seconds.append(time.perf_counter() - start)
        self.right &= np.array_equal(self._c[self._rows], self._expected)
        return seconds

    def settled(self, scheduler: hetmm.Scheduler) -> list[float]:
        time.sleep(_QUIET_SECONDS)
        return self.times(scheduler.matmul, _UNSETTLED_CALLS + _SETTLED_CALLS)[_UNSETTLED_CALLS:]

    def best_seconds(self, forced: hetmm.Scheduler) -> float:
        """The better of forced and NumPy. One call shows whether NumPy is near enough to repeat."""
        on_device = statistics.median(self.settled(forced))
        (first,) = self.times(np.matmul, 1)
        if first > 0.05 and first > 5 * on_device:
            return on_device
        return min(on_device, statistics.median(self.times(np.matmul, _SETTLED_CALLS)))

    def row(self, label: str, scheduler: hetmm.Scheduler, **rivals: float) -> Row:
        seconds = self.settled(scheduler)
        median, mean = statistics.median(seconds), statistics.mean(seconds)
        ratios = {name: median / each for name, each in rivals.items()}
        return _told(
            f"{label}, {self.dtype} {self.n}",
            median,
            scheduler.report.reason,
            self.right,
            **ratios,
            mean_to_best=mean / rivals["to_best"],
        )


def wrong(sizes: Sequence[int]) -> Iterator[Row]:
    with _started(use_cpu=False) as forced:
        cases = [(x, x.best_seconds(forced)) for x in (Case(n, "float32") for n in sizes)]
        machine = session_of(forced).plans.machine()
    host, device = machine.host, machine.accelerators[0].profile
    for factor in 0.01, 100:
        single, double = (_scaled(x, factor) for x in (host.float32_blas, host.float64_blas))
        kernels = tuple(replace(x, rates=_scaled(x.rates, factor)) for x in device.kernels)
        parts = {
            "BLAS": (replace(host, float32_blas=single, float64_blas=double), device),
            "device": (host, replace(device, kernels=kernels)),
        }
        for part, (its_host, its_device) in parts.items():
            profile = Profile("wrong", "made up", its_host, (its_device,))
            with _started(profile=profile) as scheduler:
                for case, best in cases:
                    yield case.row(f"wrong, {part} × {factor}", scheduler, to_best=best)


def untuned(sizes: Sequence[int]) -> Iterator[Row]:
    dtypes, estimates = ["float32", "float64"], tuple(x for x in files.shipped() if x.vendors)
    with mock.patch.multiple(files, shipped=lambda: estimates, users_own=list):
        unaided = _started()
    with unaided, _started(use_cpu=False) as forced, _started() as tuned:
        for case in (Case(n, dtype) for dtype in dtypes for n in sizes):
            best, shipped = case.best_seconds(forced), statistics.median(case.settled(tuned))
            yield case.row("untuned", unaided, to_best=best, to_shipped=shipped)


def cold(sizes: Sequence[int]) -> Iterator[Row]:
    """The first run leaves a helper compiling, which the second awaits."""
    compile_as_installed()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = dict.fromkeys(["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"], folder)
        run = partial(_process, n=sizes[0], environment={**os.environ, **caches})
        plain = run("numpy")
        for label in "empty", "warm", "warm":
            ours = run("hetmm")
            yield _told(
                f"cold, {label} caches",
                ours["seconds"],
                ours["reason"],
                ours["right"],
                to_numpy=ours["seconds"] / plain["seconds"],
                whole_process_to_numpy=ours["process_seconds"] / plain["process_seconds"],
            )
            _await_helpers(Path(folder, "hetmm"))


def _process(library: str, n: int, environment: dict[str, str]) -> dict[str, Any]:
    start, command = time.perf_counter(), [sys.executable, "-c", _SCRIPT, library, str(n)]
    output = subprocess.check_output(command, env=environment, cwd=ROOT)
    return json.loads(output) | {"process_seconds": time.perf_counter() - start}


def _await_helpers(folder: Path) -> None:
    import fcntl

    start = time.perf_counter()
    for path in folder.glob("built-*"):
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
    if (seconds := time.perf_counter() - start) > 0.1:
        print(f"The helper compiled for {units.seconds(seconds)} more.", flush=True)


def _started(**options: Any) -> hetmm.Scheduler:
    scheduler = hetmm.Scheduler([_gpu()], **options)
    scheduler.warm()
    return scheduler


@cache
def _gpu() -> int:
    if not hetmm.devices():
        raise SystemExit("there is no OpenCL device")
    return hetmm.devices()[0].index


def _scaled(rates: Sequence[Rate], factor: float) -> tuple[Rate, ...]:
    return tuple(Rate(rate.size, rate.flops_per_second * factor) for rate in rates)


def _told(case: str, seconds: float, reason: str, right: bool, **ratios: float) -> Row:
    figures = ", ".join(f"{ratio:.2f} {name.replace('_', ' ')}" for name, ratio in ratios.items())
    print(f"{case}: {units.seconds(seconds)}, {figures}{'' if right else ', WRONG'}")
    print(f"    {reason}", flush=True)
    status = "ok" if right else "wrong"
    return {"case": case, "status": status, "seconds": seconds, **ratios, "reason": reason}


_PARTS = {
    "wrong": (wrong, [1024, 4096]),
    "untuned": (untuned, [512, 1024, 2048, 4096, 8192]),
    "cold": (cold, [8192]),
}


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.learning", __doc__)
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    parser.add_argument("--sizes", nargs="+", type=int, help="in place of each part's own")
    parser.add_output("--results", RESULTS / "learning", "FOLDER", "a file for each part")
    arguments, all_right = parser.parse_args(argv), True
    for name in arguments.parts:
        part, sizes = _PARTS[name]
        path, rows = arguments.results / f"{name}.json", part(arguments.sizes or sizes)
        all_right &= Record.collect(path, parser.command(argv), rows).all_right
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
