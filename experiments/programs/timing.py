"""One program, run without hetmm and with it: warm in this process, or as whole processes."""

from __future__ import annotations

import importlib
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hetmm
from experiments.command import ROOT
from experiments.programs.suite.common import gaussian, sample, scaled
from experiments.records import Row

_SUITE = "experiments.programs.suite"
_REHEARSAL_SCALE = 1 / 16
_TOLERANCES = {"float32": 1e-3, "float64": 1e-8}  # iterations and eigenvectors magnify rounding
_TOTALS = re.compile(r"hetmm saw .*: (?P<percent>\d+)% of .* Devices ran (?P<launches>\d+)")


@dataclass(frozen=True)
class _Run:
    seconds: float
    answer: np.ndarray
    summary: str = ""


def warm_up(scheduler: hetmm.Scheduler, scale: float) -> None:
    """Start the devices and build their kernels, on data that no program uses."""
    scheduler.warm()
    for dtype in _TOLERANCES:
        x = gaussian(scaled(scale, 8192, 8192), dtype, seed=99)
        for a, b in (x, x), (x.T, x), (x, x[:, : max(2, len(x) // 32)]):
            scheduler.matmul(a, b)
    for dtype in "float64", "complex128":
        hetmm.linalg.inv(x[: len(x) // 2, : len(x) // 2].astype(dtype), scheduler=scheduler)


def warm(name: str, scale: float, scheduler: hetmm.Scheduler) -> Row:
    """Times `compute` alone, after a small rehearsal on each side has done its imports."""
    program = importlib.import_module(f"{_SUITE}.{name}")
    small, inputs = program.inputs(scale * _REHEARSAL_SCALE), program.inputs(scale)

    def timed() -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        answer = program.compute(*inputs)
        return time.perf_counter() - start, sample(answer)

    # hetmm goes first, so that whatever a first run still costs is not counted in its favour.
    with hetmm.accelerate(scheduler):
        program.compute(*small)
        with hetmm.accelerate(scheduler) as handle:  # whose summary leaves out the rehearsal
            ours = _Run(*timed(), handle.summary())
    program.compute(*small)
    return _compared(_Run(*timed()), ours)


def whole(name: str, scale: float, flags: Sequence[str]) -> Row:
    """Times `python` and `hetmm run` from start to exit, making the data included."""

    def timed(*launcher: str) -> _Run:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "answer.npy")
            command = [sys.executable, *launcher, "-m", f"{_SUITE}.{name}", str(scale), str(path)]
            start = time.perf_counter()
            process = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
            seconds = time.perf_counter() - start
            if process.returncode:
                raise RuntimeError(f"exit status {process.returncode}\n{process.stderr}")
            return _Run(seconds, np.load(path), process.stderr)

    importlib.import_module(f"{_SUITE}.{name}")  # or the first side would read its libraries cold
    return _compared(timed(), timed("-m", "hetmm", "run", *flags, "--summary"))


def _compared(plain: _Run, ours: _Run) -> Row:
    difference = float(abs(ours.answer - plain.answer).max() / abs(plain.answer).max())
    totals = _TOTALS.search(ours.summary)
    return {
        "status": "ok" if difference <= _TOLERANCES[plain.answer.real.dtype.name] else "wrong",
        "plain_seconds": plain.seconds,
        "hetmm_seconds": ours.seconds,
        "share": int(totals["percent"]) / 100 if totals else math.nan,
        "launches": int(totals["launches"]) if totals else None,
        "difference": difference,
        "summary": ours.summary,
    }
