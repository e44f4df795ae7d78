"""One queued product, checked as it is added."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hetmm.operands import arguments, delegation, frames
from hetmm.operands.arguments import Argument
from hetmm.operands.maps import borrower, span
from hetmm.operands.overlap import may_overlap


class Footing(NamedTuple):
    """Where an array lies. Arrays of one type with equal footings are the same matrix."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Queued(NamedTuple):
    a: Any
    b: Any
    out: Any
    footings: tuple[Footing, ...]
    """Of `a`, `b` and `out`; or nothing, if any of them is a store."""
    dtype: np.dtype
    kind: Hashable | None
    """Products of one kind can form a stack. None for one that needs all of `matmul`'s rules."""


def checked(a: Any, b: Any, out: Any) -> Queued:
    """Raises what `matmul` would."""
    if not (type(a) is type(b) is np.ndarray) and frames.are_numeric(a, b):
        a, b = frames.values(a, b)
    (a, left), (b, right) = _operand(a), _operand(b)
    if not (out is None or isinstance(out, np.ndarray)) and delegation.overrides_numpy(out):
        raise TypeError(f"this {type(out).__name__} has its own product: use matmul")
    target = None if out is None else arguments.taken_output(out, "out")
    given = (None, None) if target is None else (target.shape, target.dtype)
    shape, dtype, regular = _rules(left.shape, left.dtype, right.shape, right.dtype, *given)
    out = np.empty(shape, dtype) if out is None else out
    if not (type(left) is type(right) is np.ndarray and isinstance(out, np.ndarray)):
        return Queued(a, b, out, (), dtype, None)
    first, second, result = footings = _footing(left), _footing(right), _footing(out)

    mirrored = first.start == second.start and first.strides == second.strides[::-1]
    overwrites = any(x.start < result.stop and result.start < x.stop for x in (first, second))
    if not (overwrites or borrower(out) is None):
        overwrites = may_overlap(out, left) or may_overlap(out, right)
    stacks = regular and a is left and b is right and not (mirrored or overwrites)
    kind = (a.shape, b.shape, a.dtype, b.dtype) if stacks else None
    return Queued(a, b, out, footings, dtype, kind)


def _operand(value: Any) -> tuple[Any, Any]:
    """What to multiply, and its array if it has one: the two differ for a kept operand."""
    if type(value) is np.ndarray:
        return value, value
    if delegation.overrides_numpy(value):
        raise TypeError(f"this {type(value).__name__} has its own product: use matmul")
    if (array := (argument := Argument(value)).array) is None:
        return value if argument.lease else argument, argument
    return value if argument.lease else array, array


@functools.lru_cache(1024)
def _rules(
    a: tuple[int, ...],
    a_dtype: np.dtype,
    b: tuple[int, ...],
    b_dtype: np.dtype,
    out: tuple[int, ...] | None,
    out_dtype: np.dtype | None,
) -> tuple[tuple[int, ...], np.dtype, bool]:
    """The result's shape and type, and whether these are plain matrices of a type for kernels."""
    dtype = arguments.result_dtype(a_dtype, b_dtype, out_dtype)
    shape = arguments.check_shapes(a, b, out).result
    plain = len(a) == len(b) == len(shape) == 2 and 0 not in (*a, *b)
    return shape, dtype, plain and dtype.char in "efdFD" and (out is None or out_dtype == dtype)


def _footing(array: np.ndarray) -> Footing:
    addresses = span(array)
    return Footing(addresses.start, addresses.stop, array.shape, array.strides)
