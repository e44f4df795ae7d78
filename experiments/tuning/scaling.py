"""Simulated: what the cost model predicts for 1 to 8 GPUs, and for a GPU, an APU and a CPU."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import hetmm
from experiments.records import Record, Row
from experiments.tuning.bench import Bench
from hetmm.profiles import files
from hetmm.profiles.schema import Profile
from hetmm.tuning import plots

_GPU_SIZES = (8192, 16384, 32768, 65536, 131072)
_MOST_GPUS = 8
_APU_PROFILE = "a8-3850"
_APU_SIZES = (256, 512, 1024, 2048, 4096, 8192, 16384)


def imagined(profile: Profile, *, use_cpu: bool = True) -> hetmm.Scheduler:
    """A scheduler that plans for the profile's hardware, whatever is here."""
    with mock.patch.dict(os.environ):
        os.environ.pop("HETMM_DEVICES", None)
        return hetmm.Scheduler(profile=profile, use_cpu=use_cpu)  # type: ignore[arg-type]


def with_gpus(name: str, count: int) -> Profile:
    """The named machine with copies of its first device, each on a link of its own."""
    profile = _unpinned(files.find(name))
    return replace(profile, devices=count * profile.devices[:1])


def measure(bench: Bench) -> Iterator[Row]:
    for count in range(1, _MOST_GPUS + 1):
        scheduler = imagined(with_gpus(bench.profile, count))
        for n in _GPU_SIZES:
            yield {"profile": bench.profile, "gpus": count, **_predicted(scheduler, n)}

    papers = files.find(_APU_PROFILE)
    free, (gpu, apu) = _unpinned(papers), papers.devices
    machines = {
        "GPU + APU + CPU": imagined(free),
        "GPU + APU": imagined(free, use_cpu=False),
        "GPU": imagined(replace(free, devices=(gpu,)), use_cpu=False),
        "APU": imagined(replace(free, devices=(apu,)), use_cpu=False),
        "CPU": imagined(replace(free, devices=())),
        "the paper's policy": imagined(papers),
    }
    for name, scheduler in machines.items():
        for n in _APU_SIZES:
            yield {"profile": _APU_PROFILE, "series": name, **_predicted(scheduler, n)}


def _unpinned(profile: Profile) -> Profile:
    return replace(profile, k0=None, k1=None, recursion_point=None)


def _predicted(scheduler: hetmm.Scheduler, n: int) -> Row:
    plan = scheduler.plan(n, n, n)
    return {
        "simulated": True,
        "n": n,
        "engines_used": len({name for leaf in plan.leaves for name in leaf.engines}),
        "predicted_seconds": plan.predicted_seconds,
        "teraflops": 2e-12 * n**3 / plan.predicted_seconds,
    }


def draw(record: Record) -> Any:
    figure, (many, mixed) = plots.figure(
        "scaling as the cost model predicts it",
        "Nothing here was run. Each GPU has its own link, and all share one host's memory "
        "bandwidth. A block is packed once for all. float32, host to host.",
        columns=2,
        inches=(10, 4.4),
        simulated=True,
    )
    for n in reversed(record.distinct("n", gpus=1)):
        rows = [row for row in record.where(n=n) if "gpus" in row]
        rates = [row["teraflops"] for row in rows]
        many.plot([row["gpus"] for row in rows], rates, "o--", label=f"n = {n}")
    many.set(title=f"profile {record.rows[0]['profile']}, its GPU repeated", xlabel="GPUs offered")
    many.set(ylabel="predicted TFLOP/s", ylim=(0, 1.25 * many.dataLim.y1))
    many.legend(loc="upper left", ncols=3)

    for name, marker in zip(record.distinct("series"), "osD^vx", strict=True):
        rows = record.where(series=name)
        rates = [1e3 * row["teraflops"] for row in rows]
        mixed.plot([row["n"] for row in rows], rates, f"{marker}--", fillstyle="none", label=name)
    plots.size_axis(mixed, _APU_SIZES)
    mixed.set(title=f"profile {_APU_PROFILE}", ylabel="predicted GFLOP/s", ylim=(0, None))
    mixed.legend(loc="upper left")
    return figure
