"""Puts gates into NumPy's and SciPy's slots, also in modules imported later, and takes them out."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from hetmm.accel import entrances, gates, linalg_calls, numpy_calls, scipy_calls, slots
from hetmm.errors import warn_caller
from hetmm.host.elf import HAS_ELF, Unrecognised
from hetmm.host.threads import RLock
from hetmm.host.watching import Watcher

_MODULES = *scipy_calls.MODULES, *linalg_calls.MODULES

lock = RLock()
"""Hold it to call `install` or `remove`."""

left: dict[str, str] = {}
"""What could not be hooked, and why."""

_built: dict[tuple[gates.Gate, int], int] = {}
"""The address of each gate before each original."""

_hooked: dict[int, tuple[int, int]] = {}
"""By slot: the original, and the gate."""


def install() -> None:
    if _watcher.watching:
        return
    left.clear()
    _watcher.start()
    with _or_left("NumPy's products"):
        slots.check_system()
        found = []
        for name, (find_slot, gate) in numpy_calls.HOOKS.items():
            with _or_left(name):
                found.append((find_slot(), gate))
        _hook(found)
    for name in _MODULES:
        if module := sys.modules.get(name):
            _hook_module(module)


def remove() -> None:
    """A slot that someone else has taken since is theirs. Its gate now passes everything."""
    _watcher.stop()
    if ours := {slot: was for slot, (was, gate) in _hooked.items() if slots.read(slot) == gate}:
        slots.write(ours)
    _hooked.clear()
    entrances.restore()


def _hook_module(module: ModuleType) -> None:
    with _or_left(name := module.__name__):
        if name in scipy_calls.MODULES and not HAS_ELF:
            left["ELF"] = "hetmm reaches SciPy's `gemm`, `syrk` and `herk` only on Linux."
        elif name in scipy_calls.MODULES:
            slots.check_system()
            _hook(list(scipy_calls.hooks(module)))
        elif version := linalg_calls.unknown_version(module):
            left[name] = f"hetmm has left {name} alone, since it does not know {version}."
        else:
            linalg_calls.hook_functions(module)
            _hook(list(linalg_calls.wrapper_hooks(module)))


def _hook(found: Sequence[tuple[int, gates.Gate]]) -> None:
    wanted = {slot: (gate, slots.read(slot)) for slot, gate in found if slot not in _hooked}
    if missing := list(set(wanted.values()) - _built.keys()):
        _built.update(zip(missing, gates.build(missing), strict=True))
    _hooked.update({slot: (was, _built[gate, was]) for slot, (gate, was) in wanted.items()})
    if wanted:
        slots.write({slot: _built[each] for slot, each in wanted.items()})


@contextlib.contextmanager
def _or_left(name: str) -> Iterator[None]:
    try:
        yield
    except (Unrecognised, OSError) as error:
        left[name] = f"hetmm has left {name} alone: {error}"
        warn_caller(left[name], RuntimeWarning)


def _hook_imported(module: ModuleType) -> None:
    with lock:
        if _watcher.watching:
            _hook_module(module)


_watcher = Watcher(_MODULES.__contains__, _hook_imported)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
