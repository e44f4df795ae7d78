"""Leaves on a session the report and the trace of a whole distributed call."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from mpi4py import MPI

from hetmm.engines.protocol import Meter
from hetmm.runtime.report import EngineReport, Report
from hetmm.runtime.session import Session
from hetmm.runtime.trace import Trace

_renamed: weakref.WeakSet[Session] = weakref.WeakSet()


def trace_by_rank(session: Session) -> None:
    """From now on, rank 3 of the world writes `run.rank3.json` in place of `run.json`."""
    if (path := session.options.trace) and session not in _renamed:
        session.recorder.trace = Trace(path.with_stem(f"{path.stem}.rank{MPI.COMM_WORLD.rank}"))
        _renamed.add(session)


def finish(session: Session, reports: Sequence[Report], prefetcher: Meter, start: float) -> None:
    """Record the end of a call whose steps gave these reports."""
    stop = time.perf_counter()
    by_name = defaultdict(list)
    for report in reports:
        for engine in report.engines:
            by_name[engine.name].append(engine)
    session.recorder.last.call = Report(stop - start, tuple(map(_summed, by_name.values())))
    if session.recorder.trace:
        session.recorder.trace.add("distributed product", start, stop, [prefetcher])


def _summed(parts: Sequence[EngineReport]) -> EngineReport:
    totals: dict[str, Any] = {
        name: (max if name == "peak_bytes" else sum)([getattr(part, name) for part in parts])
        for name in (field.name for field in fields(EngineReport))
        if not isinstance(getattr(parts[0], name), str)
    }
    kernels = {kernel for part in parts for kernel in part.kernel.split("+") if kernel}
    return replace(parts[0], kernel="+".join(sorted(kernels, reverse=True)), **totals)
