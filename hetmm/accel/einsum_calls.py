"""A hook for `numpy.einsum` without `optimize`, which NumPy does by plain loops on one core.

A large contraction is done as with `optimize=True`, that is by matrix products, which the other
hooks then see. The original first does it on a corner of each operand. That shows the result's type
and layout, and raises any error but one of lengths.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_LEAST_GAIN = 8  # terms for each entry. With fewer, NumPy's loops are bound by memory too
_KEYWORDS = {"out", "optimize", "dtype", "order", "casting"}

Labels = list[Hashable]
"""Of an array's axes. Those under an ellipsis are counted back from its end, from -1."""


def most_terms(given: tuple[Any, ...]) -> int:
    """A bound that takes half a microsecond to find."""
    terms = 1
    for each in given:
        if type(each) is np.ndarray:
            terms *= each.size
    return terms


def contracted(given: tuple[Any, ...], keywords: dict[str, Any], least_terms: float) -> Any:
    """The call's result, or None if it is not such a contraction."""
    if keywords.keys() - _KEYWORDS or keywords.get("optimize", False) is not False:
        return None
    places = range(1, len(given)) if isinstance(given[0], str) else range(0, len(given) - 1, 2)
    operands, out = [given[i] for i in places], keywords.get("out")
    arrays = operands if out is None else [*operands, out]
    if len(operands) < 2 or not all(_is_numeric(each) for each in arrays):
        return None

    def call(replacements: Sequence[np.ndarray], **options: Any) -> Any:
        changed = dict(zip(places, replacements, strict=True))
        return np.einsum(*(changed.get(i, each) for i, each in enumerate(given)), **options)

    try:
        if not _is_worthwhile(operands, *_labels(given, operands), least_terms):
            return None
        corner_out = {} if out is None else {"out": np.empty_like(_corner(out))}
        sample = np.asarray(call([_corner(x) for x in operands], **keywords | corner_out))
        dtype = np.result_type(*arrays) if keywords.get("dtype") is None else keywords["dtype"]
        with np.errstate(all="ignore"):
            result = call([x.astype(dtype, copy=False) for x in operands], optimize=True)
    except (ValueError, TypeError, LookupError, MemoryError):
        return None
    if np.dtype(dtype).kind in "fc" and not np.isfinite(result).all():
        return None  # where inf and NaN come out depends on the order of the operations
    if out is None:
        return np.asarray(result)[()] if not sample.ndim else _laid_out_like(sample, result)
    if out.shape != np.shape(result) or not out.flags.writeable:
        return None
    np.copyto(out, result, "unsafe")
    return out


def _is_numeric(array: Any) -> bool:
    """NumPy rounds each sum of float16, which no product does."""
    plain = type(array) in (np.ndarray, np.memmap)
    return plain and array.size > 0 and (array.dtype.kind in "biu" or array.dtype.char in "fdFD")


def _corner(array: np.ndarray) -> np.ndarray:
    return np.asarray(array[(slice(2),) * array.ndim])


def _labels(given: tuple[Any, ...], operands: list[np.ndarray]) -> tuple[list[Labels], Any]:
    """Of the operands, and those written for the result, if any are."""
    if isinstance(given[0], str):
        text, arrow, written = given[0].replace(" ", "").replace("...", ".").partition("->")
        terms, result = [list(x) for x in text.split(",")], list(written) if arrow else None
    else:
        terms = [["." if x is ... else x for x in term] for term in given[1::2]]
        result = list(given[-1]) if len(given) % 2 else None
    for term, operand in zip(terms, operands, strict=True):
        if "." in term:
            term[(at := term.index(".")) : at + 1] = range(len(term) - 1 - operand.ndim, 0)  # type: ignore[assignment]
    return terms, result  # type: ignore[return-value]


def _is_worthwhile(
    operands: list[np.ndarray], terms: list[Labels], result: Any, least_terms: float
) -> bool:
    lengths: dict[Hashable, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, length in zip(term, operand.shape, strict=True):
            if 1 not in (length, lengths.get(label, 1)) and length != lengths[label]:
                return False
            lengths[label] = max(length, lengths.get(label, 1))
    counts = Counter(label for term in terms for label in term)
    broadcast = [x for x in lengths if isinstance(x, int) and x < 0]
    kept = {*broadcast, *([x for x in counts if counts[x] == 1] if result is None else result)}
    entries = math.prod(lengths[x] for x in lengths if x in kept) + sum(x.size for x in operands)
    return math.prod(lengths.values()) >= max(least_terms, _LEAST_GAIN * entries)


def _laid_out_like(sample: np.ndarray, result: np.ndarray) -> np.ndarray:
    """With its axes in the same order in memory."""
    order = np.argsort([-stride for stride in sample.strides], kind="stable")
    dense = np.ascontiguousarray(result.astype(sample.dtype, copy=False).transpose(order))
    return dense.transpose(np.argsort(order))
