"""Handlers for NumPy's `matmul`, `dot` and `inner`, on which its other products are built.

They stand at the entrances to those functions, not between them and BLAS. So they see every type
and any build's BLAS, they can raise, and NumPy neither clears nor mirrors a result on one core.
Whatever is out of the ordinary is left to NumPy, errors included.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hetmm.accel import dispatch, slots
from hetmm.accel.gates import Gate, Outcome, PythonGate
from hetmm.accel.sites import calling_site
from hetmm.host.elf import Unrecognised
from hetmm.operands import arguments

_ARRAYS = np.ndarray, np.matrix, np.memmap
_TYPE_CODES = "?bBhHiIlLqQefdFD"
_DEFAULTS: dict[str, list[Any]] = {
    "dtype": [None],
    "order": ["K", "C"],
    "casting": ["safe", "same_kind", "unsafe"],
    "subok": [True],
    "axes": [[(-2, -1)] * 3],  # which `@=` gives
}
"""Values of `matmul`'s keywords that change nothing."""


def _matmul(ufunc: Any, a: Any, b: Any, /, *rest: Any, **keywords: Any) -> Outcome | None:
    dispatcher = dispatch.for_caller()
    outs = keywords.pop("out", None)
    outs = (*rest, *outs) if type(outs) is tuple else rest if outs is None else (*rest, outs)
    if not dispatcher or len(outs) > 1 or not all(map(_is_default, keywords.items())):
        return None
    out = outs[0] if outs else None
    if not (pair := _matrices(a, b)):
        return None
    outcome = _offer(dispatcher, ufunc, *pair, out)
    if outcome and outcome.result is not None and out is None:
        return outcome._replace(result=arguments.wrap(outcome.result, (a, b)))
    return outcome


def _dot(_module: Any, /, *given: Any, **keywords: Any) -> Outcome | None:
    return _dot_like(dispatch.for_caller(), np.dot, given, keywords)


def _dot_method(*given: Any, **keywords: Any) -> Outcome | None:
    return _dot_like(dispatch.for_caller(), np.dot, given, keywords)


def _inner(_module: Any, /, *given: Any) -> Outcome | None:
    return _dot_like(dispatch.for_caller(), np.inner, given, {}) if len(given) == 2 else None


def _dot_like(
    dispatcher: dispatch.Dispatcher | None,
    function: Callable[..., Any],
    given: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Outcome | None:
    a, b, *outs = *given, *keywords.values()
    if not dispatcher or len(outs) > 1 or keywords.keys() - {"out"}:
        return None
    out = outs[0] if outs else None
    if not (pair := _matrices(a, b)) or pair[1].ndim > 2:
        return None
    if type(out) is np.ndarray and not out.flags.carray:
        return None
    left, right = pair[0], pair[1].T if function is np.inner else pair[1]
    outcome = _offer(dispatcher, function, left, right, out, uses_blas=left.ndim == 2)
    if outcome and outcome.result is not None and out is None:
        winner = max(a, b, key=lambda x: getattr(x, "__array_priority__", 0.0))
        if type(winner) in (np.matrix, np.memmap):
            return outcome._replace(result=outcome.result.view(type(winner)))
    return outcome


def _is_default(keyword: tuple[str, Any]) -> bool:
    name, value = keyword
    return any(type(value) is type(x) and value == x for x in _DEFAULTS.get(name, ()))


def _matrices(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Plain arrays, if both are matrices or stacks of a type that hetmm has."""
    if not (type(a) is type(b) is np.ndarray):
        if not {type(a), type(b)} <= {*_ARRAYS, list, tuple}:
            return None
        try:
            a, b = np.asarray(a), np.asarray(b)
        except ValueError:
            return None
    suits = a.ndim > 1 < b.ndim and a.dtype.char in _TYPE_CODES and b.dtype.char in _TYPE_CODES
    return (a, b) if suits else None


def _offer(
    dispatcher: dispatch.Dispatcher,
    function: Callable[..., Any],
    a: np.ndarray,
    b: np.ndarray,
    out: Any,
    uses_blas: bool = True,
) -> Outcome | None:
    if out is not None and not (type(out) is np.ndarray and out.flags.writeable):
        return None
    # The search for overflow needs the operands as they were.
    overwrites = out is not None and (np.may_share_memory(out, a) or np.may_share_memory(out, b))

    def raising_flags(c: np.ndarray) -> Callable[[], object]:
        return partial(function, *_flag_raisers(a, b, c)) if _is_heeded() else tuple

    outcome = dispatcher.offer(
        a,
        b,
        out,
        calling_site(a, b),
        uses_blas=uses_blas,
        apart=overwrites,
        if_not_finite=raising_flags,
    )
    if outcome is None or (c := outcome.result) is None:
        return outcome
    if out is not None and overwrites:
        np.copyto(out, c)
    return Outcome(c if out is None else out, outcome.finish)


def _is_heeded() -> bool:
    state = np.geterr()
    return state["over"] != "ignore" or state["invalid"] != "ignore"


def _flag_raisers(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two vectors whose product sets the floating-point flags that `c = a @ b` would have.

    NumPy multiplies them, and so warns, raises or calls back in its own way.
    """

    def arose(is_bad: Callable[[np.ndarray], np.ndarray]) -> bool:
        inherited = is_bad(a).any(-1, keepdims=True) | is_bad(b).any(-2, keepdims=True)
        return bool((is_bad(c) & ~inherited).any())

    large = np.finfo(c.dtype).max if arose(lambda x: ~np.isfinite(x)) else 0
    infinite = np.inf if arose(np.isnan) else 0
    return np.array([large, infinite], c.dtype), np.array([large, 0], c.dtype)


def _matmul_slot() -> int:
    if type(np.matmul) is not np.ufunc:
        raise Unrecognised("it is not NumPy's own function")
    return id(np.matmul) + slots.vectorcall_offset(np.ufunc)


_WITH_KEYWORDS = slots.FASTCALL | slots.KEYWORDS

HOOKS: dict[str, tuple[Callable[[], int], Gate]] = {
    "numpy.matmul": (_matmul_slot, PythonGate(_matmul)),
    "numpy.dot": (
        lambda: slots.of_builtin(inspect.unwrap(np.dot), _WITH_KEYWORDS),
        PythonGate(_dot),
    ),
    "numpy.ndarray.dot": (
        lambda: slots.of_builtin(np.empty(0).dot, _WITH_KEYWORDS),
        PythonGate(_dot_method, self_is_operand=True),
    ),
    "numpy.inner": (
        lambda: slots.of_builtin(inspect.unwrap(np.inner), slots.FASTCALL),
        PythonGate(_inner, has_keywords=False),
    ),
}
"""By name: what finds the function's slot, and its gate."""
