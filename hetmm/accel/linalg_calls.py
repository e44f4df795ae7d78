"""Hooks for the functions of `numpy.linalg` and `scipy.linalg`, SciPy's wrappers, and `einsum`.

They stand at the entrances, before any scan or copy of the arguments, which one core would make.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from hetmm.accel import dispatch, einsum_calls, entrances, slots
from hetmm.accel.gates import Gate, ObjectGate
from hetmm.host.elf import Unrecognised
from hetmm.linalg import as_numpy, as_scipy, as_scipy_orthogonal, as_wrappers
from hetmm.linalg.arguments import Replacement
from hetmm.runtime.factoring import is_under_way

MODULES = {
    "numpy.linalg": as_numpy.REPLACEMENTS,
    "scipy.linalg": as_scipy.REPLACEMENTS | as_scipy_orthogonal.REPLACEMENTS,
}

_LEFT = {
    "numpy.linalg": "eig eigvals",
    "scipy.linalg": "cholesky_banded cossin eig eig_banded eigh_tridiagonal eigvals expm funm "
    "hessenberg ldl logm ordqz qr_multiply qz rq schur solve_banded solve_continuous_lyapunov "
    "solve_sylvester solve_toeplitz solveh_banded sqrtm",
}
"""Long functions that stay with LAPACK. The summary tells of them."""

_EINSUM_SLOWNESS = 16  # its loops take as long over one term as LAPACK does over so many flops
_in_einsum = ContextVar("in_einsum", default=False)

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
    hooks = {name: _hook(name, each) for name, each in MODULES[module.__name__].items()}
    hooks |= {
        name: _watch(name) for name in _LEFT[module.__name__].split() if hasattr(module, name)
    }
    for name, hook in hooks.items():
        if not (function := getattr(module, name, None)):
            raise Unrecognised("it is still being imported")
        _enter(function, hook, module.__name__)
    if module.__name__ == "numpy.linalg":
        _enter(np.einsum, entrances.Hook(_offer_einsum, ()), "numpy")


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


def _enter(function: Any, hook: entrances.Hook, package: str) -> None:
    """Past NumPy's `__array_function__`, and past SciPy's loop over a stack.

    A function of anyone else's that has been put there may call the original, or may not.
    """
    function = inspect.unwrap(function, stop=entrances.is_entered)
    if isinstance(function, FunctionType) and function.__module__.startswith(package):
        entrances.enter(function, hook)


@functools.cache
def _entrance(wrapper: Any, name: str, replacement: Replacement) -> Any:
    """The type's `__call__` goes on calling what its slot held at first."""
    return entrances.before(wrapper.__call__, _hook(name, replacement))


def _hook(name: str, replacement: Replacement) -> entrances.Hook:
    def offer(
        given: tuple[Any, ...], keywords: dict[str, Any]
    ) -> AbstractContextManager[Any] | None:
        if not (dispatcher := dispatch.current()) or is_under_way.get():
            return None
        if replacement.rough_flops(given, keywords) < dispatcher.session.brief_flops[replacement]:
            return dispatcher.sparing_cores() if dispatcher.saw_start else None
        if request := replacement.request(given, keywords):
            return dispatcher.attempt(name, request)
        return dispatcher.missing(name, given, "hetmm does not take these options or arguments.")

    return entrances.Hook(offer, replacement.arrays)


def _watch(name: str) -> entrances.Hook:
    def offer(given: tuple[Any, ...], _: dict[str, Any]) -> AbstractContextManager[Any] | None:
        dispatcher, reason = dispatch.current(), f"hetmm has no {name} of its own."
        return dispatcher.missing(name, given, reason) if dispatcher else None

    return entrances.Hook(offer, ((0,), (-1,)))


def _offer_einsum(
    given: tuple[Any, ...], keywords: dict[str, Any]
) -> AbstractContextManager[Any] | None:
    if not ((dispatcher := dispatch.current()) and (contraction := einsum_calls.read(given))):
        return None
    if contraction.terms * _EINSUM_SLOWNESS < dispatcher.session.least_flops or _in_einsum.get():
        return None
    return _einsum(dispatcher, contraction, given, keywords)


@contextlib.contextmanager
def _einsum(
    dispatcher: dispatch.Dispatcher,
    contraction: einsum_calls.Contraction,
    given: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Iterator[Any]:
    token = _in_einsum.set(True)
    try:
        with dispatcher.missing("einsum", given, "This part of it is no matrix product."):
            yield einsum_calls.contracted(contraction, given, keywords)
    finally:
        _in_einsum.reset(token)
