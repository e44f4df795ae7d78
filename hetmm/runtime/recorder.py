"""Leaves each call's report, trace and warnings."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from hetmm.errors import DeviceError, warn_caller
from hetmm.planning.machine import BLAS
from hetmm.runtime.journal import Journal
from hetmm.runtime.report import EngineReport, Report
from hetmm.runtime.trace import Trace


class _Last(threading.local):
    call: Report | tuple[float, int] = Report(0.0, ())
    """A call that NumPy got whole leaves only its seconds and flops, which is quicker."""


class Recorder:
    def __init__(self, trace: Trace | None) -> None:
        self.trace, self.last = trace, _Last()

    @property
    def report(self) -> Report:
        if isinstance(call := self.last.call, Report):
            return call
        seconds, flops = call
        return Report(
            seconds, (EngineReport(BLAS, "blas", "blas", flops, compute_seconds=seconds),)
        )

    @contextlib.contextmanager
    def recording(self, label: str, start: float) -> Iterator[Journal]:
        """Wraps one public call."""
        journal = Journal(tracing=self.trace is not None)
        try:
            yield journal
        except BaseException as error:
            if not isinstance(error, DeviceError):  # whose message tells of the faults itself
                warn_caller(journal.warnings)
            raise
        finally:
            stop, meters = time.perf_counter(), list(journal.meters.values())
            self.last.call = Report(stop - start, tuple(map(EngineReport._read, meters)))
        if self.trace:
            self.trace.add(label, start, stop, meters)
        warn_caller(journal.warnings)
