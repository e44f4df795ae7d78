"""Writes timelines in the Chrome trace format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hetmm.engines.meter import ACTIVITIES, Meter

_OPENING, _CLOSING = b'{"displayTimeUnit": "ms", "traceEvents": [\n', b"\n]}\n"


class Trace:
    """A file that gains each call of one scheduler, and is valid JSON between calls.

    Each engine is a process in it, and each activity a thread. Process 0 shows the calls.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._origin = path, time.perf_counter()
        self._processes: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, label: str, start: float, stop: float, meters: Iterable[Meter]) -> None:
        with self._lock:
            begun = bool(self._processes) and self._path.exists()
            if not begun:
                self._processes.clear()
            events = [*self._introduce("calls"), self._event("calls", 0, label, start, stop)]
            for meter in meters:
                events += self._introduce(meter.name)
                events += self._engine_events(meter)
            text = ",\n".join(map(json.dumps, events)).encode()
            with self._path.open("r+b" if begun else "wb") as file:
                if begun:
                    file.seek(-len(_CLOSING), os.SEEK_END)
                file.write((b",\n" if begun else _OPENING) + text + _CLOSING)

    def _engine_events(self, meter: Meter) -> Iterator[dict[str, Any]]:
        """Launches overlap, which one thread's events may not, so an activity has two tracks."""
        busy_until = dict.fromkeys(ACTIVITIES, -float("inf"))
        for activity, start, stop in sorted(meter.intervals or (), key=lambda each: each.start):
            second = start < busy_until[activity]
            if not second:
                busy_until[activity] = stop
            track = 2 * ACTIVITIES.index(activity) + second
            yield self._event(meter.name, track, activity, start, stop)

    def _introduce(self, name: str) -> Iterator[dict[str, Any]]:
        if name in self._processes:
            return
        self._processes[name] = pid = len(self._processes)
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
        for track in range(2 * len(ACTIVITIES) if pid else 0):
            label = {"name": ACTIVITIES[track // 2]}
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": label}

    def _event(
        self, process: str, track: int, name: str, start: float, stop: float
    ) -> dict[str, Any]:
        times = {
            "ts": round((start - self._origin) * 1e6, 1),
            "dur": round((stop - start) * 1e6, 1),
        }
        return {"ph": "X", "name": name, "pid": self._processes[process], "tid": track, **times}
