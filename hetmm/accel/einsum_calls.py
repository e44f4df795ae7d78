"""A hook for `numpy.einsum` without `optimize`, which NumPy does by plain loops on one core.

A large contraction is done as with `optimize=True`, that is by matrix products, which the other
hooks then see. The original first does it on a corner of each operand. That shows the result's type
and layout, and raises any error but one of lengths.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # `np.name` is slow, as NumPy has a `__getattr__`

_LEAST_GAIN = 8  # terms for each entry. With fewer, NumPy's loops are bound by memory too
_KEYWORDS = {"out", "optimize", "dtype", "order", "casting"}


class Contraction(NamedTuple):
    """A call's subscripts, as the lists of axes that `einsum` also takes."""

    operands: list[list[int]]
    result: list[int]
    terms: int
    is_product: bool
    """Whether it has enough terms for each entry to gain from matrix products."""
    regroups: bool
    """Whether products would group its factors otherwise, so that inf and NaN might move."""


def read(given: tuple[Any, ...]) -> Contraction | None:
    """None if the call is wrong, or has other operands than arrays. This takes a microsecond."""
    try:
        if isinstance(subscripts := given[0], str):
            return _read(subscripts, *[each.shape for each in given[1:]])
        lists = *given[1::2], *given[-1:][: len(given) % 2]
        return _read(tuple(map(tuple, lists)), *[each.shape for each in given[:-1:2]])
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def contracted(contraction: Contraction, given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The call's result, or None if the original is to do it."""
    if keywords.keys() - _KEYWORDS or keywords.get("optimize", False) is not False:
        return None
    places = range(1, len(given)) if isinstance(given[0], str) else range(0, len(given) - 1, 2)
    operands, out = [given[i] for i in places], keywords.get("out")
    arrays = operands if out is None else [*operands, out]
    if not (contraction.is_product and all(map(_is_numeric, arrays))):
        return None
    if keywords.get("order") in ("A", "a"):  # it asks whether they are dense, which corners are not
        keywords = keywords | {"order": "CF"[all(each.flags.f_contiguous for each in operands)]}
    try:
        corners = (_corner(each) if i in places else each for i, each in enumerate(given))
        corner_out: dict[str, Any] = {} if out is None else {"out": np.empty_like(_corner(out))}
        sample = np.asarray(np.einsum(*corners, **keywords | corner_out))
        dtype = np.result_type(*arrays) if keywords.get("dtype") is None else keywords["dtype"]
        order = sorted(range(sample.ndim), key=lambda axis: -sample.strides[axis])
        converted = [each.astype(dtype, copy=False) for each in operands]
        dense = _by_products(
            converted, contraction.operands, [contraction.result[i] for i in order]
        )
    except (ValueError, TypeError, LookupError, MemoryError):
        return None
    if contraction.regroups and not np.isfinite(dense).all():
        return None
    if out is None:
        return np.asarray(dense, sample.dtype, order="C").transpose(np.argsort(order))[()]
    if out.shape != (result := dense.transpose(np.argsort(order))).shape or not out.flags.writeable:
        return None
    np.copyto(out, result, "unsafe")
    return out


def _by_products(operands: list[ndarray], axes: list[list[int]], result: list[int]) -> ndarray:
    """NumPy takes the first of two as the right factor. So, as a rule, C order needs no copy."""
    pairs = sorted(zip(operands, axes, strict=True), key=lambda x: not {*result[-1:]} & {*x[1]})
    with np.errstate(all="ignore"):
        return np.asarray(np.einsum(*sum(pairs, ()), result, optimize=True))


def _is_numeric(array: Any) -> bool:
    """NumPy rounds each sum of float16, which no product does."""
    plain = type(array) in (ndarray, np.memmap)
    return plain and array.size > 0 and (array.dtype.kind in "biu" or array.dtype.char in "fdFD")


def _corner(array: ndarray) -> ndarray:
    return np.asarray(array[(slice(2),) * array.ndim])


@functools.lru_cache(256)
def _read(subscripts: str | Sequence[Sequence[Any]], *shapes: tuple[int, ...]) -> Contraction:
    """An axis has its letter's code, or its number. Those under an ellipsis count back from -1."""
    if isinstance(subscripts, str):
        texts = subscripts.replace(" ", "").replace("...", ".").replace("->", ",").split(",")
        subscripts = [[... if letter == "." else ord(letter) for letter in text] for text in texts]
    operands = [_spelled(x, len(y) - len(x) + 1) for x, y in zip(subscripts, shapes, strict=False)]
    lengths: dict[int, int] = {}
    for axes, shape in zip(operands, shapes, strict=True):
        for axis, length in zip(axes, shape, strict=True):
            if 1 not in (length, lengths.get(axis, 1)) and length != lengths[axis]:
                raise ValueError("the lengths of an axis differ")
            lengths[axis] = max(length, lengths.get(axis, 1))
    counts = Counter(axis for axes in operands for axis in axes)
    if len(subscripts) > len(shapes):
        result = _spelled(subscripts[-1], sum(axis < 0 for axis in counts))
    else:
        result = sorted(axis for axis in counts if axis < 0 or counts[axis] == 1)

    terms, numbers = math.prod(lengths.values()), {axis: i for i, axis in enumerate(lengths)}
    entries = math.prod(lengths[axis] for axis in result) + sum(map(math.prod, shapes))
    is_product = len(shapes) > 1 and terms >= _LEAST_GAIN * entries
    summed = (axis for axis in counts if axis not in result)
    regroups = len(shapes) > 2 or any(_spanning(axis, operands, shapes) < 2 for axis in summed)
    *operands, result = ([numbers[axis] for axis in axes] for axes in (*operands, result))
    return Contraction(operands, result, terms, is_product, regroups)


def _spelled(axes: Sequence[Any], hidden: int) -> list[int]:
    """With so many axes in the place of an ellipsis."""
    return [x for axis in axes for x in (range(-hidden, 0) if axis is ... else [axis])]


def _spanning(axis: int, operands: list[list[int]], shapes: Sequence[tuple[int, ...]]) -> int:
    """The operands that vary along it."""
    return sum(axis in x and y[x.index(axis)] > 1 for x, y in zip(operands, shapes, strict=True))
