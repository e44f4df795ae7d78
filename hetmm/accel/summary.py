"""What each line of a program computed, where, why, and for how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from hetmm import tables, units
from hetmm.accel import prospects, sites
from hetmm.accel.sites import Factored, Line, Missed, Multiplied, Site
from hetmm.host.threads import get_ident

_MOST_LINES = 20
_NO_DEVICE = "There is no GPU or accelerator in use, so the CPU ran them all. See `hetmm probe`."
_NONE_SEEN = "Small calls, and products with a vector, are passed straight on and not counted."


@dataclass(slots=True)
class _Row:
    longest: Site
    engines: str
    reason: object
    """Of the latest call like the longest."""
    longest_seconds: float = 0.0
    seconds: float = 0.0
    calls: int = 0
    varied: bool = False


class Text(str):
    """A summary. A notebook shows it as a table."""

    html = ""

    def _repr_html_(self) -> str:
        return self.html

    def _repr_pretty_(self, printer: object, _cycle: bool) -> None:
        printer.text(self)  # type: ignore[attr-defined]


class Summary:
    def __init__(self) -> None:
        self.rows: dict[tuple[Line, str, str], _Row] = {}
        self._start, self.launches, self.starting_seconds = perf_counter(), 0, 0.0
        self._stop: float | None = None
        self._counted = defaultdict[int, float](float)

    @property
    def counted_seconds(self) -> float:
        """Of this thread's calls so far. One that makes others can leave out their time."""
        return self._counted[get_ident()]

    def add(
        self,
        site: Site,
        engines: str,
        reason: object,
        seconds: float,
        launches: int = 0,
        starting_seconds: float = 0.0,
    ) -> None:
        """`starting_seconds` is the part of the call that it spent waiting for devices to start."""
        self._counted[get_ident()] += seconds
        self.launches += launches
        self.starting_seconds += (starting_seconds := min(starting_seconds, seconds))
        seconds -= starting_seconds
        self._join(_Row(site, engines, reason, seconds, seconds, 1))

    def absorb(self, other: Summary) -> None:
        self.launches += other.launches
        self.starting_seconds += other.starting_seconds
        for row in other.rows.copy().values():
            self._join(replace(row))

    def close(self) -> None:
        self._stop = self._stop or perf_counter()

    def text(self, has_no_device: Callable[[], bool], notes: Sequence[str]) -> Text:
        """Whether there is a device is asked only if a call stayed on the CPU."""
        elapsed = (self._stop or perf_counter()) - self._start
        rows = sorted(self.rows.copy().values(), key=lambda row: -row.seconds)
        seen = [row for row in rows if not isinstance(row.longest[1], Missed)]
        no_device = bool(seen) and not self.launches and has_no_device()
        heading = list(self._heading(rows, elapsed))
        if no_device:
            gains = [(row, x) for row in seen if (x := _seconds_on_a_gpu(row))]
            heading += _NO_DEVICE, _prospect(gains, elapsed)
            reasons = {row.longest: "" for row in seen}
            reasons |= {row.longest: prospects.told(seconds) for row, seconds in gains}
            rows = [replace(x, reason=reasons.get(x.longest, x.reason)) for x in rows]
        table = list(_table(rows, elapsed))
        lines = heading.copy()
        for share, seconds, place, *details in table:
            lines += f"{share:>4} {seconds:>8}  {place}", *(" " * 15 + x for x in details if x)
        text, headings = (
            Text("\n".join((*lines, *notes))),
            ("Share", "Time", "Line", "Calls", "Why"),
        )
        text.html = tables.as_html("\n".join((*heading, *notes)), headings, table)
        return text

    def _join(self, new: _Row) -> None:
        line, called = new.longest
        row = self.rows.setdefault((line, new.engines, called.function), new)
        if row is new:
            return
        row.varied |= new.varied or new.longest != row.longest
        if new.longest_seconds > row.longest_seconds:
            row.longest, row.longest_seconds = new.longest, new.longest_seconds
        if new.longest == row.longest:
            row.reason = new.reason
        row.seconds += new.seconds
        row.calls += new.calls

    def _heading(self, rows: Sequence[_Row], elapsed: float) -> Iterator[str]:
        products, factored, missed = (
            [row for row in rows if isinstance(row.longest[1], kind)]
            for kind in (Multiplied, Factored, Missed)
        )
        calls = _count(products, "product") + f" and {_count(factored, 'call')} of linalg" * bool(
            factored
        )
        seconds = _seconds(products + factored)
        yield (
            f"hetmm saw {calls}, which took {units.seconds(seconds)}: "
            f"{seconds / elapsed:.0%} of {units.seconds(elapsed)}. "
            f"Devices ran {self.launches} kernel{'s' * (self.launches != 1)}."
        )
        if starting := self.starting_seconds:
            yield f"Waiting for the devices to start took {_share(starting, elapsed)} more."
        if missed:
            took = _share(_seconds(missed), elapsed)
            yield f"It could not take {_count(missed, 'long call')}, which took {took}."
        if not rows:
            yield _NONE_SEEN


def _table(rows: Sequence[_Row], elapsed: float) -> Iterator[tuple[str, ...]]:
    def timed(seconds: float, *cells: str) -> tuple[str, ...]:
        return f"{seconds / elapsed:.0%}", units.seconds(seconds), *cells

    for row in rows[:_MOST_LINES]:
        line, called = row.longest
        calls = f"{_count([row], 'call')} on {row.engines}: {called}" + ", and others" * row.varied
        yield timed(row.seconds, sites.named(line), calls, str(row.reason))
    if rest := rows[_MOST_LINES:]:
        yield timed(_seconds(rest), f"{len(rest)} other line{'s' * (len(rest) != 1)}", "", "")


def _seconds_on_a_gpu(row: _Row) -> float | None:
    """Of all its calls, going by the longest. None unless a GPU would be given them."""
    seconds = prospects.seconds_on_a_gpu(row.longest[1], row.longest_seconds)
    return seconds and seconds * row.seconds / row.longest_seconds


def _prospect(gains: Sequence[tuple[_Row, float]], elapsed: float) -> str:
    before, after = _seconds(row for row, _ in gains), sum(seconds for _, seconds in gains)
    return prospects.verdict(before, after, elapsed)


def _seconds(rows: Iterable[_Row]) -> float:
    return sum(row.seconds for row in rows)


def _share(seconds: float, elapsed: float) -> str:
    return f"{units.seconds(seconds)} ({seconds / elapsed:.0%})"


def _count(rows: Sequence[_Row], noun: str) -> str:
    number = sum(row.calls for row in rows)
    return f"{number} {noun}" + "s" * (number != 1)
