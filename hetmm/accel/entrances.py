"""Stands a hook in the entrance of a Python function, for every name that refers to the function.

The function stays the same object. Its code is exchanged for a few lines that ask the hook, and
that call a copy of the function if the hook leaves the call to it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from hetmm.errors import HOOK_FILE

_SOURCE = """
def outer({cells}):
    def entrance(*given, **keywords):
        hook = "hook"
        original = "original"
        try:
            is_small = {entries} < "Small".entries
        except (LookupError, TypeError):
            is_small = False
        if is_small or (offer := hook(given, keywords)) is None:
            return original(*given, **keywords)
        with offer as found:
            return original(*given, **keywords) if found is None else found
        [{cells}]
"""
"""The new code must name as many variables of enclosing functions as the old did."""

_replaced: dict[FunctionType, tuple[CodeType, CodeType]] = {}
"""Each function's own code, and ours."""


class Small:
    entries: float = math.inf
    """A call whose arrays have fewer goes straight on, in about a third of a microsecond."""


class Hook(NamedTuple):
    offer: Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any] | None]
    """Gives what wraps the call and has its result. Either None leaves the call to the original."""
    arrays: tuple[tuple[int, ...], ...]
    """For each array that matters, its place among the arguments, and within that argument."""


def before(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """A new function, for an original that is not written in Python."""
    return FunctionType(_code(original, hook, 0), {})


def is_entered(function: Callable[..., Any]) -> bool:
    return function in _replaced


def enter(function: FunctionType, hook: Hook) -> None:
    """`function` must not be a wrapper of another."""
    if function in _replaced:
        return
    own, defaults, cells = function.__code__, function.__defaults__, function.__closure__
    original = FunctionType(own, function.__globals__, function.__name__, defaults, cells)
    original.__kwdefaults__ = function.__kwdefaults__
    ours = _code(original, hook, len(own.co_freevars)).replace(co_name=own.co_name)
    _replaced[function] = own, ours
    vars(function)["__wrapped__"] = original  # for its signature and its source
    function.__code__ = ours


def restore() -> None:
    """A function whose code someone else has exchanged since is theirs."""
    for function, (own, ours) in _replaced.items():
        if function.__code__ is ours:
            function.__code__ = own
            vars(function).pop("__wrapped__", None)
    _replaced.clear()


def _code(original: Callable[..., Any], hook: Hook, cells: int) -> CodeType:
    code = _template(cells, hook.arrays)
    given = {"hook": hook.offer, "original": original, "Small": Small}
    return code.replace(co_consts=tuple(given.get(x, x) for x in code.co_consts))


@functools.cache
def _template(cells: int, arrays: tuple[tuple[int, ...], ...]) -> CodeType:
    paths = ("".join(f"[{place}]" for place in each) for each in arrays)
    entries = " + ".join(f"getattr(given{path}, 'size', 0)" for path in paths) or "1e99"
    source = _SOURCE.format(cells=", ".join(f"cell{i}" for i in range(cells)), entries=entries)
    code = compile(source, HOOK_FILE, "exec")
    for _ in "outer", "entrance":
        code = next(x for x in code.co_consts if isinstance(x, CodeType))
    return code
