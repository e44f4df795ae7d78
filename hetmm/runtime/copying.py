"""The host's part in its devices' work: the threads that copy, and the memory of new results."""

from __future__ import annotations

import numpy as np

from hetmm.host import processor, spinning
from hetmm.host.copier import Channel, Helpers
from hetmm.host.results import ResultMemory
from hetmm.planning.machine import Machine

_WORTH_MAPPING_BYTES = 4 << 20


class Copying:
    """Its threads start with the first engine. Only `channels` and `empty` work without a turn."""

    def __init__(self) -> None:
        self._threads: tuple[Helpers, Channel] | None = None
        """With the channel for what may wait until they are idle."""
        self._retired: list[Helpers] = []
        """Those still to be closed, if Ctrl-C cut `close` short."""
        self._results, self._in_background = ResultMemory(), False
        self.scratch = ResultMemory()
        """For Winograd's recursion on BLAS."""

    def channels(self, machine: Machine, engine: int) -> tuple[Channel, Channel]:
        """For one engine's packing, and for its unpacking."""
        if self._threads is None:
            spinning.find()
            helpers = Helpers(min(machine.host.cores, processor.cores()), len(machine.accelerators))
            self._threads = helpers, helpers.background()
        return self._threads[0].channels(engine)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A new result. Only beside a device is the cost of new pages worth avoiding."""
        return (self._results.empty if self._threads else np.empty)(shape, dtype)

    def take_cores(self) -> None:
        """A turn begins: BLAS's idle threads go to sleep, and ours stay awake between copies."""
        if self._threads:
            spinning.stop()
            self._threads[0].stay_awake(True)

    def give_cores_back(self) -> None:
        spinning.allow()
        if self._threads:
            if self._in_background:
                self._threads[1].settle(skip=True)
            self._threads[0].stay_awake(False)
        self._in_background = False

    def map_pages(self, fresh: np.ndarray) -> None:
        """Have idle threads map a new result's pages, until the turn ends."""
        plain = fresh.dtype.kind in "biufc" and fresh.dtype.char not in "gG"
        if (
            plain
            and fresh.nbytes >= _WORTH_MAPPING_BYTES
            and self._threads
            and not self._in_background
        ):
            self._in_background = True
            self._threads[1].start_mapping(fresh)

    def largest(self, floats: np.ndarray) -> float | bool:
        """The greatest magnitude in a dense array, inf for a NaN, or False with no threads."""
        if not self._threads:
            return False
        self._in_background, channel = True, self._threads[1]
        return channel.extent(channel.start_scan(floats.reshape(1, 1, -1))).largest

    def close(self) -> None:
        self._results.clear()
        self.scratch.clear()
        if self._threads:
            self._retired.append(self._threads[0])
            self._threads = None
        while self._retired:
            self._retired[-1].close()
            self._retired.pop()
