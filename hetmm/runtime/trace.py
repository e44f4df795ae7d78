"""Writes timelines in the Chrome trace format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hetmm.engines.protocol import ACTIVITIES, Meter
from hetmm.errors import warn_caller
from hetmm.host.threads import Lock, uninterrupted

_OPENING, _CLOSING = b'{"displayTimeUnit": "ms", "traceEvents": [\n', b"\n]}\n"

EXCHANGE, WAIT = "exchange", "wait"
"""Of MPI: a panel is on its way; and the engines stand idle for it."""

_CALLS = "calls"
_TRACKS_PER_ROLE = 1000

Event = dict[str, Any]


class Trace:
    """A file that gains each call of one scheduler, and is valid JSON between calls.

    Each engine is a process in it, and each activity a thread. Process 0 shows the calls. One
    thread's events may not overlap, so an activity has as many threads as it needs.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._origin, self._writer = path, time.perf_counter(), os.getpid()
        self._processes: dict[str, int] = {}
        self._busy_until: dict[tuple[str, str], list[float]] = {}
        self._size_bytes: int | None = None
        """As it was left. A file of any other size is begun anew."""
        self._lock = Lock()

    def add(self, label: str, start: float, stop: float, meters: Iterable[Meter]) -> None:
        if os.getpid() == self._writer:  # a forked child would garble its parent's file
            try:
                uninterrupted(self._add, label, start, stop, meters)
            except OSError as failure:
                warn_caller(f"cannot write the trace {self.path}: {failure}", RuntimeWarning)

    def _add(self, label: str, start: float, stop: float, meters: Iterable[Meter]) -> None:
        with self._lock:
            size_bytes, self._size_bytes = self._size_bytes, None
            begun = self.path.exists() and self.path.stat().st_size == size_bytes
            if not begun:
                self._processes, self._busy_until = {}, {}
            events = list(self._events(_CALLS, _CALLS, label, start, stop))
            for meter in meters:
                for began, ended, activity in sorted(meter.intervals or ()):
                    events += self._events(meter.name, activity, activity, began, ended)
            text = ",\n".join(map(json.dumps, events)).encode()
            with self.path.open("r+b" if begun else "wb") as file:
                if begun:
                    file.seek(-len(_CLOSING), os.SEEK_END)
                file.write((b",\n" if begun else _OPENING) + text + _CLOSING)
            self._size_bytes = self.path.stat().st_size

    def _events(
        self, process: str, role: str, label: str, start: float, stop: float
    ) -> Iterator[Event]:
        """One interval, after the names of its process and its thread if they are new."""
        if process not in self._processes:
            self._processes[process] = len(self._processes)
            yield _naming("process_name", process, self._processes[process], 0)
        start, stop = (round((each - self._origin) * 1e6, 1) for each in (start, stop))
        tracks = self._busy_until.setdefault((process, role), [])
        track = next((i for i, until in enumerate(tracks) if until <= start), len(tracks))
        pid = self._processes[process]
        tid = (_CALLS, *ACTIVITIES, EXCHANGE, WAIT).index(role) * _TRACKS_PER_ROLE + track
        if track == len(tracks):
            yield _naming("thread_name", role, pid, tid)
        tracks[track : track + 1] = [stop]
        times = {"ts": start, "dur": round(stop - start, 1)}
        yield {"ph": "X", "name": label, "pid": pid, "tid": tid, **times}


def _naming(kind: str, name: str, pid: int, tid: int) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}
