"""What an engine's thread does while it has nothing to enqueue."""

from __future__ import annotations

import time

from hetmm.engines.opencl.commands import Commands
from hetmm.engines.opencl.transfers import Transfers
from hetmm.host.threads import sleep

_SPIN_SECONDS = 3e-4  # a nap lasts about 0.1 ms, which only a longer wait can afford
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 2e-5, 1e-3


class Idling:
    def __init__(self, commands: Commands, transfers: Transfers, may_spin: bool) -> None:
        self._commands, self._transfers, self._since = commands, transfers, 0.0
        self._spin_seconds = _SPIN_SECONDS if may_spin else 0.0

    def rest(self) -> None:
        """Wait a little, usefully if possible. Naps grow longer as the wait does."""
        if self._commands.check_next() or self._transfers.assist():
            self._since = 0.0
        elif not self._since:
            self._since = time.perf_counter()
        elif (idle := time.perf_counter() - self._since) > self._spin_seconds:
            sleep(min(max(idle / 32, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))

    def end(self) -> None:
        """Something has moved."""
        self._since = 0.0
