"""What a call did. One recorder feeds the report, the trace and the warnings."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from hetmm import tables, units
from hetmm.engines.protocol import DOWNLOAD, MULTIPLY, PACK, PREPARE, UNPACK, UPLOAD, Meter
from hetmm.errors import DeviceError, warn_caller
from hetmm.planning.machine import BLAS
from hetmm.runtime.trace import Trace


@dataclass(frozen=True)
class EngineReport:
    name: str
    kind: str
    """`"blas"` or `"opencl"`."""
    kernel: str
    """The kernel that ran. If the guard sent blocks to a second, both, joined by `+`."""
    flops: int
    launches: int = 0
    """Multiply kernels; BLAS has none."""
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    peak_bytes: int = 0
    packing_seconds: float = 0.0
    """The host's copying, in both directions. The three times overlap one another."""
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0
    bytes_packed: int = 0
    """Of the operands, copied by the host. A block that engines share counts for one of them."""


@dataclass(frozen=True)
class Report:
    seconds: float
    engines: tuple[EngineReport, ...]
    """Those that were given work."""
    reason: str = ""
    """One sentence: why these engines ran the call."""

    def _repr_html_(self) -> str:
        headings = "Engine", "Kernel", "Work", "Launches", "Up", "Down", "Computing"
        rows = (
            (
                *(x.name, x.kernel, units.flops(x.flops), x.launches),
                *map(units.format_bytes, (x.bytes_to_device, x.bytes_from_device)),
                units.seconds(x.compute_seconds),
            )
            for x in self.engines
        )
        return tables.as_html(f"{units.seconds(self.seconds)}. {self.reason}", headings, rows)


Reason = object
"""Its `str` is the sentence, which few calls are asked for."""

TOO_BRIEF = "NumPy ran it, since it is too brief for a device to help."


class _Last(threading.local):
    call: Report | tuple[float, int | dict[str, Meter], Reason] = Report(0.0, ())
    """Until it is asked for: its seconds; its meters or, if NumPy got it whole, flops; and why."""


class Recorder:
    def __init__(self, trace: Trace | None) -> None:
        self.trace, self.last = trace, _Last()

    @property
    def largest_term(self) -> float:
        """As a `Meter`'s, for this thread's last call. Ask for it before the report."""
        return max([meter.largest_term for meter in self._meters], default=math.inf)

    @property
    def outline(self) -> tuple[str, Reason, int]:
        """The engines with their kernels, the reason and the launches, quicker than a report."""
        names, launches = [], 0
        for meter in self._meters:
            names.append(f"{meter.name} ({_kernels(meter)})" if meter.launches else meter.name)
            launches += sum(meter.launches.values())
        call = self.last.call
        return ", ".join(names), call.reason if isinstance(call, Report) else call[2], launches

    @property
    def _meters(self) -> Iterable[Meter]:
        counts = 0 if isinstance(call := self.last.call, Report) else call[1]
        return () if isinstance(counts, int) else counts.values()

    @property
    def report(self) -> Report:
        """Of this thread's last call."""
        if isinstance(call := self.last.call, Report):
            return call
        seconds, counts, reason = call
        if isinstance(counts, int):
            engines = [EngineReport(BLAS, "blas", "blas", counts, compute_seconds=seconds)]
        else:
            engines = list(map(_read, counts.values()))
        self.last.call = report = Report(seconds, tuple(engines), str(reason))
        return report


class Recording:
    """Wraps one public call, however many jobs it takes."""

    def __init__(self, recorder: Recorder, label: object, start: float) -> None:
        self.meters: dict[str, Meter] = {}
        self.warnings: list[str] = []
        self._reason: tuple[int, Reason] = 0, "There was nothing to multiply."
        self._trace, self._last = recorder.trace, recorder.last
        self._label, self._start = label, start

    def meter(self, engine: str, kind: str) -> Meter:
        if engine not in self.meters:
            self.meters[engine] = Meter(engine, kind, tracing=self._trace is not None)
        return self.meters[engine]

    def explain(self, reason: Reason, flops: int) -> None:
        """A call of several products gives the reason of its largest."""
        if flops >= self._reason[0]:
            self._reason = flops, reason

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        stop = time.perf_counter()
        self._last.call = stop - self._start, self.meters, self._reason[1]
        if self._trace and error is None:
            self._trace.add(str(self._label), self._start, stop, self.meters.values())
        if not isinstance(error, DeviceError):  # whose message tells of the faults itself
            for message in self.warnings:
                warn_caller(message)


def _kernels(meter: Meter) -> str:
    return "+".join(sorted(meter.launches, reverse=True))


def _read(meter: Meter) -> EngineReport:
    seconds = meter.seconds
    return EngineReport(
        meter.name,
        meter.kind,
        "blas" if meter.kind == "blas" else _kernels(meter),
        meter.flops,
        sum(meter.launches.values()),
        meter.bytes_to_device,
        meter.bytes_from_device,
        meter.peak_bytes,
        seconds[PACK] + seconds[UNPACK],
        seconds[UPLOAD] + seconds[DOWNLOAD],
        seconds[PREPARE] + seconds[MULTIPLY],
        meter.bytes_packed,
    )
