"""Which calls the engines take. The original gets all others, and raises its own errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hetmm.runtime.factoring import Factoring, Request

Reader = Callable[..., Request | None]
"""Has the parameters of an original. It reads no entry of a matrix, and changes nothing."""

_READING_FLOPS = 16  # take as long as reading an entry of the matrix does


class Replacement:
    """hetmm's version of one function of NumPy's or SciPy's."""

    def __init__(self, thirds: int, matrix: int, sides: int | None, reader: Reader) -> None:
        code = getattr(reader, "func", reader).__code__
        names = code.co_varnames[len(getattr(reader, "args", ())) :]
        self._reader, self._thirds = reader, thirds
        self._matrix, self._sides = (matrix, names[matrix]), sides and (sides, names[sides])
        self._is_paired = "_and_" in names[matrix]  # a factor, with its pivots or its triangle
        self.arrays = ((matrix, 0)[: 1 + self._is_paired], *[(sides or 0,)] * bool(sides))
        """The places of the matrix, and of any sides, among the arguments."""

    def rough_flops(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        """Enough to tell a brief call, in under a microsecond. A list counts for nothing."""
        try:
            place, name = self._matrix
            a = given[place] if place < len(given) else keywords[name]
            order = min((a := a[0] if self._is_paired else a).shape[-2:])
            flops = a.size * (order * self._thirds // 3 + _READING_FLOPS)
            if self._sides:
                place, name = self._sides
                b = given[place] if place < len(given) else keywords[name]
                flops += 2 * order * getattr(b, "size", 0)
        except (AttributeError, LookupError, TypeError, ValueError):
            return 0
        return flops

    def request(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Request | None:
        try:
            request = self._reader(*given, **keywords)
        except (TypeError, ValueError):  # the original says what is wrong, in its own words
            return None
        return request and request._replace(rough=(self, self.rough_flops(given, keywords)))


def replacement(
    thirds: int, *, matrix: int = 0, sides: int | None = None
) -> Callable[[Reader], Replacement]:
    """Makes one of a reader. Its work on the `matrix` is so many `thirds` of n³ flops.

    `matrix` and `sides` are the places of those parameters.
    """
    return functools.partial(Replacement, thirds, matrix, sides)


def over_stacks(reader: Reader) -> Reader:
    """Lets a reader of one matrix take a stack. If any of them fails, the original gets all."""

    def read(a: Any, *given: Any, **keywords: Any) -> Request | None:
        if (stack := plain(a)) is None or stack.ndim <= 2:
            return reader(a, *given, **keywords)
        shape, stack = stack.shape[:-2], np.broadcast_to(stack, stack.shape)  # so read-only

        def run(call: Factoring) -> Any:
            results = []
            for index in np.ndindex(shape):
                try:
                    results.append(reader(stack[index], *given, **keywords).run(call))  # type: ignore[union-attr]
                except np.linalg.LinAlgError:
                    return None
                if results[-1] is None:
                    return None
            return _stacked(results, shape)

        first = reader(stack[(0,) * len(shape)], *given, **keywords)
        return first and Request(first.workload._replace(matrices=math.prod(shape)), run)

    return read


def _stacked(results: Sequence[Any], shape: tuple[int, ...]) -> Any:
    if isinstance(first := results[0], tuple):
        parts = [_stacked(each, shape) for each in zip(*results, strict=True)]
        return getattr(type(first), "_make", tuple)(parts)
    return np.stack(results).reshape(shape + np.shape(first))


def plain(given: Any) -> ndarray | None:
    """As an array of some numbers, unless its class could change what the original does."""
    special = hasattr(given, "__array_wrap__") or hasattr(given, "__array_function__")
    if special and type(given) not in (ndarray, np.memmap):
        return None
    if not (special or isinstance(given, (list, tuple)) or hasattr(given, "__array__")):
        return None
    array = np.asarray(given)
    numeric = array.dtype.kind in "iu" or array.dtype.char in "fdFD"
    return array if numeric and array.size else None


def matrix(given: Any) -> ndarray | None:
    return a if (a := plain(given)) is not None and a.ndim == 2 else None


def squares(given: Any) -> ndarray | None:
    """A square matrix, or a stack of them."""
    a = plain(given)
    return a if a is not None and a.ndim >= 2 and a.shape[-1] == a.shape[-2] else None


def square(given: Any) -> ndarray | None:
    return a if (a := squares(given)) is not None and a.ndim == 2 else None


def system(matrix: Any, sides: Any) -> tuple[ndarray, ndarray] | None:
    """One square matrix, and a vector or a matrix with as many rows."""
    return with_sides(square(matrix), sides)


def with_sides(a: ndarray | None, sides: Any) -> tuple[ndarray, ndarray] | None:
    if a is None or (b := plain(sides)) is None:
        return None
    return (a, b) if b.ndim <= 2 and b.shape[:1] == a.shape[:1] else None


def pivots(given: Any, lu: ndarray) -> ndarray | None:
    found = plain(given)
    suits = found is not None and found.dtype.kind in "iu" and found.shape == lu.shape[:1]
    return found if suits else None


def are_flags(*given: Any) -> bool:
    return all(is_one_of(each, 0, 1) for each in given)


def is_one_of(given: Any, *whole_numbers: int) -> bool:
    value = given[()] if type(given) is ndarray else given  # as SciPy's `cho_factor` gives `lower`
    return isinstance(value, (int, np.integer, np.bool_)) and value in whole_numbers
