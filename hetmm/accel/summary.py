"""What each line of a program computed, where, why, and for how long."""

from __future__ import annotations

import contextlib
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import numpy as np

from hetmm import units
from hetmm.errors import HOOK_FILE
from hetmm.planning.factorizations import Workload

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_RUNNER = os.path.join(PACKAGE, "cli", "run.py")  # the frames beyond it are not the program's
_FOLDERS = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
_OURS = PACKAGE, HOOK_FILE, contextlib.__file__
_LIBRARIES = *_OURS, "<frozen ", *(folder + os.sep for folder in _FOLDERS)
_MOST_LINES = 20
_NO_DEVICE = "There is no GPU or accelerator in use, so the CPU ran them all. See `hetmm probe`."
_NONE_SEEN = "Small calls, and products with a vector, are passed straight on and not counted."

Line = tuple[str, int]


class Factored(NamedTuple):
    function: str
    workload: Workload

    def __str__(self) -> str:
        _, dtype, m, n, sides, matrices = self.workload
        shape = "×".join(map(str, (matrices, m, n)[matrices == 1 :]))
        return f"{self.function} of {shape}" + f" and {m}×{sides}" * bool(sides) + f", {dtype}"


Site = tuple[Line, Factored | tuple[tuple[int, ...], tuple[int, ...], np.dtype, np.dtype]]
"""With what was called there. For a product, that is the shapes and types of its operands."""


def calling_site(a: np.ndarray, b: np.ndarray) -> Site:
    return calling_line(), (a.shape, b.shape, a.dtype, b.dtype)


def calling_line() -> Line:
    """The program's innermost line. On a thread that runs only libraries, theirs."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    innermost = frame
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = None if frame.f_code.co_filename == _RUNNER else frame.f_back
    if frame is None:
        frame = innermost
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("compiled code", 0)


@dataclass(slots=True)
class _Row:
    longest: Site
    reason: object
    """Of the latest call like the longest."""
    longest_seconds: float = 0.0
    seconds: float = 0.0
    calls: int = 0
    varied: bool = False


class Summary:
    def __init__(self) -> None:
        self._rows: dict[tuple[Line, str, str], _Row] = {}
        self._start, self._launches = perf_counter(), 0
        self._stop: float | None = None

    def add(
        self, site: Site, engines: str, reason: object, seconds: float, launches: int = 0
    ) -> None:
        key = site[0], engines, getattr(site[1], "function", "")
        row = self._rows.get(key) or self._rows.setdefault(key, _Row(site, reason))
        row.varied |= site != row.longest
        if seconds > row.longest_seconds:
            row.longest, row.longest_seconds = site, seconds
        if site == row.longest:
            row.reason = reason
        row.seconds += seconds
        row.calls += 1
        self._launches += launches

    def close(self) -> None:
        self._stop = self._stop or perf_counter()

    def text(self, no_device: bool) -> str:
        """With `no_device`, one sentence stands for every line's reason."""
        elapsed = (self._stop or perf_counter()) - self._start
        rows = sorted(self._rows.copy().items(), key=lambda item: -item[1].seconds)
        seconds = sum(row.seconds for _, row in rows)
        others = sum(row.calls for (*_, function), row in rows if function)
        seen = _count(sum(row.calls for _, row in rows) - others, "product")
        seen += f" and {_count(others, 'call')} of linalg" * bool(others)
        heading = (
            f"hetmm saw {seen}, which took {units.seconds(seconds)}: "
            f"{seconds / elapsed:.0%} of {units.seconds(elapsed)}. "
            f"Devices ran {_count(self._launches, 'kernel')}."
        )
        lines = [heading, *[_NO_DEVICE] * no_device] if rows else [heading, _NONE_SEEN]
        for ((path, number), engines, _), row in rows[:_MOST_LINES]:
            place = _shortened(path) + (f":{number}" if number else "")
            lines += [
                f"{row.seconds / elapsed:4.0%} {units.seconds(row.seconds):>8}  {place}",
                f"{'':15}{_count(row.calls, 'call')} on {engines}: {_operands(row)}",
                *[f"{'':15}{row.reason}"] * (not no_device),
            ]
        if rest := rows[_MOST_LINES:]:
            seconds = sum(row.seconds for _, row in rest)
            lines.append(
                f"{seconds / elapsed:4.0%} {units.seconds(seconds):>8}  "
                f"{_count(len(rest), 'other line')}"
            )
        return "\n".join(lines)


def _shortened(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the program has removed its working folder
        return path


def _operands(row: _Row) -> str:
    if isinstance(called := row.longest[1], Factored):
        return f"{called}" + ", and others" * row.varied
    a, b, a_dtype, b_dtype = called
    shapes = " @ ".join("×".join(map(str, shape)) for shape in (a, b))
    dtypes = " and ".join(dict.fromkeys((a_dtype.name, b_dtype.name)))
    return f"{shapes}, {dtypes}" + ", and others" * row.varied


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
