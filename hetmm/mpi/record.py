"""Leaves on a scheduler the report and the trace of a whole distributed call."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from mpi4py import MPI

from hetmm.engines.meter import Meter
from hetmm.runtime.report import EngineReport, Report
from hetmm.runtime.trace import Trace
from hetmm.scheduler import Scheduler

_renamed: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def trace_by_rank(scheduler: Scheduler) -> None:
    """From now on, rank 3 of the world writes `run.rank3.json` in place of `run.json`."""
    if (path := scheduler._options.trace) and scheduler not in _renamed:
        scheduler._recorder.trace = Trace(path.with_stem(f"{path.stem}.rank{MPI.COMM_WORLD.rank}"))
        _renamed.add(scheduler)


def finish(scheduler: Scheduler, reports: Sequence[Report], courier: Meter, start: float) -> None:
    """Record the end of a call whose steps gave these reports."""
    stop = time.perf_counter()
    by_name = defaultdict(list)
    for report in reports:
        for engine in report.engines:
            by_name[engine.name].append(engine)
    scheduler._recorder.last.call = Report(stop - start, tuple(map(_summed, by_name.values())))
    if scheduler._recorder.trace:
        scheduler._recorder.trace.add("distributed product", start, stop, [courier])


def _summed(parts: Sequence[EngineReport]) -> EngineReport:
    totals: dict[str, Any] = {
        name: (max if name == "peak_bytes" else sum)([getattr(part, name) for part in parts])
        for name in (field.name for field in fields(EngineReport))
        if not isinstance(getattr(parts[0], name), str)
    }
    kernels = {kernel for part in parts for kernel in part.kernel.split("+") if kernel}
    return replace(parts[0], kernel="+".join(sorted(kernels, reverse=True)), **totals)
