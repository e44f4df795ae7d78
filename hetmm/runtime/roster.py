"""What is known of a session's devices: which are starting, which are ready, which have failed."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping

from hetmm.profiles.kernels import KERNELS, PORTABLE
from hetmm.profiles.schema import DeviceProfile

_versions = itertools.count(1)


class Roster:
    """Any thread may read it. Engines are known by their names."""

    def __init__(self) -> None:
        self.failed: dict[str, str] = {}
        """Each with its fault."""
        self.measured: dict[str, DeviceProfile] = {}
        """The profiles that engines have corrected by timing themselves."""
        self.news: list[str] = []
        """Warnings that arose outside any call, for the next call to give."""
        self.clear()

    def clear(self) -> None:
        """No device is ready any more, and a start that is under way is to stop."""
        self._ready: dict[str, dict[str, frozenset[str]]] = {}
        """By type and engine. The inner dicts are replaced, and never changed."""
        self.starts: dict[Hashable, bool] = {}
        """By kind of product: whether its start in the background is still under way."""
        self.changed()

    def changed(self) -> None:
        self.version = next(_versions)
        """It changes with anything that could change a plan."""

    @property
    def has_started(self) -> bool:
        return bool(self._ready)

    @property
    def is_starting(self) -> bool:
        return True in self.starts.values()

    def ready_kernels(self, dtype: str) -> Mapping[str, frozenset[str]]:
        """By engine, the kernels that could run at once for results of this type."""
        return self._ready.get(dtype, {})

    def note_ready(self, engine: str, dtype: str, kernel: str) -> None:
        """The kernels on which this one falls back are built with it."""
        ready = self.ready_kernels(dtype)
        kernels = ready.get(engine, frozenset()).union(with_fallbacks(kernel))
        self._ready[dtype] = {**ready, engine: kernels}
        self.changed()

    def note_failed(self, engine: str, fault: str) -> None:
        self.failed[engine] = fault
        for dtype, ready in tuple(self._ready.items()):
            self._ready[dtype] = {name: ready[name] for name in ready if name != engine}
        self.changed()


def with_fallbacks(kernel: str) -> list[str]:
    """The kernel, after those that take the blocks that its guards refuse."""
    witness = KERNELS[kernel].witness
    return list(dict.fromkeys((PORTABLE, witness.reserve if witness else kernel, kernel)))
