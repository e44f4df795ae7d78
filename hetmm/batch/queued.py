"""One queued product, checked as it is added. That takes a few microseconds."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # `np.name` is slow, as NumPy has a `__getattr__`

from hetmm.operands import arguments, delegation, frames
from hetmm.operands.arguments import Argument
from hetmm.operands.maps import address, borrower, reach
from hetmm.operands.overlap import may_overlap

Layout = tuple[tuple[int, ...], tuple[int, ...] | None, np.dtype]
"""A shape, its strides unless it is a store's, and a type."""


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """All about a product but where its arrays are. Like products share one."""

    layouts: tuple[Layout, ...]
    """Of `a`, `b` and `out`."""
    reaches: tuple[int, ...]
    """For each of those, from its address to its first byte and past its last. Empty for stores."""
    dtype: np.dtype
    kind: Hashable | None
    """Equal for plain matrices of one shape and type, which can form a stack."""


class Queued(NamedTuple):
    a: Any
    b: Any
    out: Any
    form: Form
    addresses: tuple[int, ...]
    """Of `a`, `b` and `out`; or nothing, if any of them is a store."""
    kind: Hashable | None
    """The form's, or None if this product needs all of `matmul`'s rules."""
    borrows: bool = True
    """Whether `out` may lie in a file."""


def checked(a: Any, b: Any, out: Any) -> Queued:
    """Raises what `matmul` would."""
    left, right, target = a, b, out
    if not (type(a) is type(b) is ndarray):
        a, b = frames.values(a, b) if frames.are_numeric(a, b) else (a, b)
        (a, left), (b, right) = _operand(a), _operand(b)
    layouts = (
        (left.shape, left.strides if type(left) is ndarray else None, left.dtype),
        (right.shape, right.strides if type(right) is ndarray else None, right.dtype),
    )
    if out is None:
        target = out = np.empty(*_result(*layouts, None))
    elif not (type(out) is ndarray and out.flags.writeable):
        if not isinstance(out, ndarray) and delegation.overrides_numpy(out):
            raise TypeError(f"this {type(out).__name__} has its own product: use matmul")
        target = arguments.taken_output(out, "out")
    strides = target.strides if isinstance(out, ndarray) else None
    form = _form(*layouts, (target.shape, strides, target.dtype))
    if not form.reaches:
        return Queued(a, b, out, form, (), None)

    x, y, z = addresses = address(left), address(right), address(target)
    x0, x1, y0, y1, z0, z1 = form.reaches
    mirrored = x == y and left.strides == right.strides[::-1]
    overwrites = (x + x0 < z + z1 and z + z0 < x + x1) or (y + y0 < z + z1 and z + z0 < y + y1)
    if (borrows := borrower(out) is not None) and not overwrites:
        overwrites = may_overlap(out, left) or may_overlap(out, right)
    stacks = a is left and b is right and not (mirrored or overwrites)
    return Queued(a, b, out, form, addresses, form.kind if stacks else None, borrows)


def _operand(value: Any) -> tuple[Any, Any]:
    """What to multiply, and its array if it has one: the two differ for a kept operand."""
    if type(value) is ndarray:
        return value, value
    if delegation.overrides_numpy(value):
        raise TypeError(f"this {type(value).__name__} has its own product: use matmul")
    if (array := (argument := Argument(value)).array) is None:
        return value if argument.lease else argument, argument
    return value if argument.lease else array, array


@functools.lru_cache(1024)
def _result(a: Layout, b: Layout, out: Layout | None) -> tuple[tuple[int, ...], np.dtype]:
    """Its shape and type."""
    dtype = arguments.result_dtype(a[2], b[2], out and out[2])
    return arguments.check_shapes(a[0], b[0], out and out[0]).result, dtype


@functools.lru_cache(1024)
def _form(a: Layout, b: Layout, out: Layout) -> Form:
    shape, dtype = _result(a, b, out)
    is_plain = len(a[0]) == len(b[0]) == len(shape) == 2 and 0 not in (*a[0], *b[0])
    stacks = is_plain and dtype.char in "efdFD" and out[2] == dtype
    reaches = [reach(x, y, z.itemsize) for x, y, z in (a, b, out) if y is not None]
    ends = sum(reaches, ()) if len(reaches) == 3 else ()
    return Form((a, b, out), ends, dtype, str((a[::2], b[::2])) if stacks else None)
