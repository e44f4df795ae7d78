"""One entry of the router's table: BLAS against the devices, on one class of calls.

It reads no clock. Times are kept as *paces*, in seconds for each unit of work, so that calls of
different sizes within the class can be compared. A *side* is True for the devices.
"""

from __future__ import annotations

from typing import NamedTuple

from hetmm import units

CLEAR_WIN = 0.8
"""The devices lead only within this part of BLAS's time. They also slow the next call of BLAS."""

_CALLS = 2, 3  # that time each side. A device's first plans and its second allocates
_REMEMBERED = 5  # calls, so that two odd ones do not move their median
_SHARE_FOR_TRIALS = 0.01  # of the time spent, which keeps the loss to NumPy within the noise
_FIRST_LOSS_SECONDS = 0.1  # that a first trial may risk: a quarter of what the start has cost


class Standing(NamedTuple):
    """A race at one moment."""

    side: bool
    """The one that gets the next call."""
    leader: bool
    paces: tuple[float, float]
    timed: tuple[bool, bool]
    """Whether each pace is measured, or still the first guess."""

    def told(self, devices: str, work: int) -> str:
        """Why the side got a call of so much work, as a sentence."""
        ours, theirs = (
            f"a {'measured' if self.timed[x] else 'predicted'} "
            f"{units.seconds(self.paces[x] * work)} on {devices if x else 'BLAS'}"
            for x in (self.side, not self.side)
        )
        if self.side != self.leader:
            return f"It was a trial of {devices if self.side else 'BLAS'}, against {theirs}."
        return f"It takes {ours}, against {theirs}."


class Race:
    def __init__(self, paces: tuple[float, float], open_: bool) -> None:
        """The paces are first guesses. Until the race is open, BLAS runs in it alone."""
        self._open, self._recent = open_, [tuple[float, ...]()] * 2
        self._credit_seconds = 0.0
        """What trials may spend."""
        leader = open_ and paces[True] < CLEAR_WIN * paces[False]
        self.standing = Standing(leader, leader, paces, (False, False))

    def observe(self, side: bool, work: int, seconds: float) -> None:
        due, leader, paces, timed = self.standing
        recent = self._recent[side] = (*self._recent[side], seconds / work)[-_REMEMBERED:]
        self._credit_seconds += _SHARE_FOR_TRIALS * seconds if side == leader else -seconds
        if side != due or len(recent) < _CALLS[side]:
            return
        # A side's first calls are slow, so until there are enough for a median the best counts.
        pace = sorted(recent)[_REMEMBERED // 2 if len(recent) == _REMEMBERED else 0]
        paces = (paces[0], pace) if side else (pace, paces[1])
        timed = timed[0] or not side, timed[1] or side
        due = leader = self._open and paces[True] < CLEAR_WIN * paces[False]
        if self._open and self._can_afford(not leader, paces, timed, work):
            due = not leader
        if side != due != self.standing.leader:  # its earlier times are stale
            self._recent[due] = ()
        self.standing = Standing(due, leader, paces, timed)

    def _can_afford(
        self, side: bool, paces: tuple[float, float], timed: tuple[bool, bool], work: int
    ) -> bool:
        """Whether to try the side that is behind. Its first trial may lose a little on credit."""
        theirs, ours = _CALLS[side] * work * paces[side], _CALLS[side] * work * paces[not side]
        advance = 0.0 if timed[side] else ours + min(ours, _FIRST_LOSS_SECONDS)
        return theirs < self._credit_seconds + advance
