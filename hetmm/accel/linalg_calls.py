"""Hooks for the functions of `numpy.linalg` and `scipy.linalg`, and SciPy's wrappers of LAPACK.

They stand at the entrances, before any scan or copy of the arguments, which one core would make.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FunctionType, ModuleType
from typing import Any

from hetmm.accel import dispatch, entrances, slots
from hetmm.accel.gates import Gate, ObjectGate
from hetmm.host.elf import Unrecognised
from hetmm.linalg import as_numpy, as_scipy, as_scipy_orthogonal, as_wrappers
from hetmm.linalg.arguments import Replacement
from hetmm.runtime.factoring import is_under_way

MODULES = {
    "numpy.linalg": as_numpy.REPLACEMENTS,
    "scipy.linalg": as_scipy.REPLACEMENTS | as_scipy_orthogonal.REPLACEMENTS,
}

_VERSIONS = {
    "numpy": ("NumPy", ("1.26.", "2.0.", "2.1.", "2.2.", "2.3.", "2.4.", "2.5.")),
    "scipy": ("SciPy", ("1.17.", "1.18.")),
}
"""Those whose results, errors and warnings the replacements are known to give."""


def unknown_version(module: ModuleType) -> str:
    """Of the package of one of `MODULES`, in words. It is empty if hetmm knows it."""
    package = sys.modules[module.__name__.partition(".")[0]]
    name, known = _VERSIONS[package.__name__]
    if getattr(getattr(module, "lapack", None), "HAS_ILP64", False):
        return f"{name} {package.__version__} with 64-bit pivots"
    return "" if package.__version__.startswith(known) else f"{name} {package.__version__}"


def hook_functions(module: ModuleType) -> None:
    for name, replacement in MODULES[module.__name__].items():
        if not (function := getattr(module, name, None)):
            raise Unrecognised("it is still being imported")
        # Past NumPy's `__array_function__`, and past SciPy's loop over a stack.
        function = inspect.unwrap(function, stop=entrances.is_entered)
        # A function of anyone else's that has been put there may call the original, or may not.
        if isinstance(function, FunctionType) and function.__module__.startswith(module.__name__):
            entrances.enter(function, _hook(name, replacement))


def wrapper_hooks(module: ModuleType) -> Iterator[tuple[int, Gate]]:
    """The wrappers are compiled objects, so their types' slots get gates."""
    if module.__name__ == "scipy.linalg":
        slots.check_system()
        for home, replacements in ("_flapack", as_wrappers.LAPACK), ("_fblas", as_wrappers.BLAS):
            wrappers = vars(sys.modules[f"scipy.linalg.{home}"])
            pairs = tuple(
                (wrappers[x], _entrance(wrappers[x], x, y)) for x, y in replacements.items()
            )
            yield slots.of_calls(type(pairs[0][0])), ObjectGate(pairs)


@functools.cache
def _entrance(wrapper: Any, name: str, replacement: Replacement) -> Any:
    """The type's `__call__` goes on calling what its slot held at first."""
    return entrances.before(wrapper.__call__, _hook(name, replacement))


def _hook(name: str, replacement: Replacement) -> entrances.Hook:
    def offer(
        given: tuple[Any, ...], keywords: dict[str, Any]
    ) -> AbstractContextManager[Any] | None:
        if not (dispatcher := dispatch.current()):
            return None
        if replacement.rough_flops(given, keywords) < dispatcher.session.brief_flops[replacement]:
            return None
        if is_under_way.get() or not (request := replacement.request(given, keywords)):
            return None
        return dispatcher.attempt(name, request)

    return entrances.Hook(offer, replacement.arrays)
