"""A session's engines: opens each when it is needed, drops one that fails, and closes them all."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from hetmm.engines import hardware
from hetmm.engines.protocol import Engine, Meter
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.host.threads import RLock, new_thread, uninterrupted
from hetmm.planning.machine import BLAS
from hetmm.runtime.copying import Copying
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.roster import Roster
from hetmm.runtime.turns import Occupant, Turns

_Result = TypeVar("_Result")

_everyone: weakref.WeakSet[Engines] = weakref.WeakSet()


class Engines:
    def __init__(self, inventory: Inventory, roster: Roster) -> None:
        self._inventory, self.roster = inventory, roster
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        self.started: dict[str, Engine] = {}
        self.copying = Copying()
        self.turns = Turns(self.copying)
        self._opening, self._spare = RLock(), dict[None, Engines]()

    def run(self, action: Callable[[Engines], _Result], job: Occupant) -> _Result:
        """Do a job's action, which must not return False, in its turn.

        A job that the running one may be waiting for gets a second set of engines.
        """
        if (result := self.turns.take(action, self, job=job)) is False:
            spare = self._spare.setdefault(None, Engines(self._inventory, self.roster))
            result = spare.run(action, job)
        for engine in tuple(self.started.values()):
            self.note_profile(engine)
        return result

    def with_direct_path(self, signature: Hashable) -> str | None:
        """The engine whose direct path is open for such arguments."""
        for name, engine in tuple(self.started.items()):
            if engine.can_repeat(signature):
                return name
        return None

    def new(self, name: str) -> Engine:
        """A new engine for that device. It may be warmed, but runs nothing until it is adopted."""
        with self._opening:
            machine = self._inventory.machine
            index = [each.name for each in machine.accelerators].index(name)
            channels = self.copying.channels(machine, index)
            for each in name, BLAS:
                self.turns.add_thread(each)
            profile = self.roster.measured.get(name, machine.accelerators[index].profile)
            return hardware.open_engine(name, self._inventory.devices[name], profile, channels)

    def adopt(self, engine: Engine) -> bool:
        """False if its device has an engine already, or has failed."""
        with self._opening:
            name = engine.name
            return (
                name not in self.roster.failed and self.started.setdefault(name, engine) is engine
            )

    def note_profile(self, engine: Engine) -> None:
        """Later plans are made with whatever the engine has measured of itself."""
        if engine.profile is not self.roster.measured.get(engine.name):
            given = (each.profile for each in self._inventory.machine.accelerators)
            if not any(engine.profile is each for each in given):
                self.roster.measured[engine.name] = engine.profile
                self.roster.changed()

    def tidy(self) -> None:
        """Free released operands' blocks now. Where that cannot be, the next job does it."""
        for engines in self, *self._spare.values():
            engines.turns.take(engines._tidy)

    def close(self, ending: bool = False) -> None:
        """Let the devices go, after the running job is done or, if `ending` for good, cut short."""
        self.turns.ending |= ending
        for spare in tuple(self._spare.values()):
            spare.close(ending)
        if self.turns.take(self._close) is False:  # a callback or a finalizer cannot await its job
            new_thread("hetmm-close", self._close_later, daemon=False).start()

    def _close_later(self) -> None:
        while self.turns.take(self._close) is False:
            pass

    # These need the turn.

    def engine(self, name: str) -> Engine:
        if self.turns.ending and threading.current_thread().daemon:
            raise SystemExit  # the interpreter may not end while a thread is in a driver
        return self.started.get(name) or uninterrupted(self._open, name)

    def repeat(
        self, name: str, signature: Hashable, matrices: Sequence[Any], warnings: list[str]
    ) -> Meter | None:
        """Take the direct path. None leaves the product to a plan, which writes all of C anew."""
        try:
            return self.engine(name).repeat(signature, *matrices) if name in self.started else None
        except OutOfMemory:
            pass
        except EngineFault as fault:
            self.dismiss(name, warnings, fault)
        return None

    def dismiss(self, name: str, warnings: list[str], fault: EngineFault) -> None:
        """Never use this engine again."""
        warnings.append(f"{name} failed, so its work moves to other engines: {fault}")
        self.roster.note_failed(name, str(fault))
        if engine := self.started.pop(name, None):
            self.turns.submit(name, engine.close).result()

    def _open(self, name: str) -> Engine:
        with self._opening:
            return self.started.get(name) or self.started.setdefault(name, self.new(name))

    def _tidy(self) -> None:
        for engine in tuple(self.started.values()):
            engine.tidy()

    def _close(self) -> None:
        with self._opening:
            self.roster.clear()
            while self.started:
                self.started.popitem()[1].close()
            self.turns.end_threads()
            self.copying.close()


def _after_fork() -> None:
    for engines in _everyone:
        hardware.abandon(vars(engines).copy())
        engines.roster.clear()
        engines._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
