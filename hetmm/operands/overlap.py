"""Whether arguments share their storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from hetmm.operands.arguments import Argument
from hetmm.operands.storage import Mapping, Place, holdings, mapping_of, place_of
from hetmm.operands.stores import Store

_OVERLAP_SEARCH_STEPS: Any = 10_000


def may_overlap(out: Any, operand: Any) -> bool:
    """Whether writing to `out` could change `operand`. When in doubt, it could."""
    if isinstance(out, Store) or isinstance(operand, Store):
        return _stores_overlap(out, operand)
    if out.base is None and operand.base is None:
        return out is operand
    first = mapping_of(out)
    if first is not None and (second := mapping_of(operand)) is not None and first is not second:
        return _meet(place_of(first), place_of(second))
    try:
        return bool(np.shares_memory(out, operand, max_work=_OVERLAP_SEARCH_STEPS))
    except np.exceptions.TooHardError:
        return True


def files_mapped_twice(mappings: Iterable[Mapping]) -> list[set[int]]:
    """The `id`s of the maps, for each file that may be behind more than one of them."""
    places = {key: place_of(x) for key, x in {id(x): x for x in mappings}.items()}
    nameless = {place.file_bytes for place in places.values() if place.file is None}
    files: dict[Hashable, set[int]] = defaultdict(set)
    for key, place in places.items():
        files[place.file_bytes if place.file_bytes in nameless else place.file].add(key)
    return [keys for keys in files.values() if len(keys) > 1]


def same_matrices(first: Argument, second: Argument) -> bool:
    """Whether the two are one array seen the same way, as the factors of X.T @ X are."""
    x, y = first.array, second.array
    if x is None or y is None:
        return first.data is second.data and first.transposed == second.transposed
    alike = (x.strides, x.shape, x.dtype) == (y.strides, y.shape, y.dtype)
    return alike and x.ctypes.data == y.ctypes.data


def _stores_overlap(out: Any, operand: Any) -> bool:
    target, source = (x.given if isinstance(x, Store) else x for x in (out, operand))
    if target is source:
        return True
    written = holdings(target)
    # One that has no room for its entries reduces them, and may well consult an operand to do so.
    if sum(each.entries for each in written) < np.prod(out.shape, dtype=float):
        return False
    read = holdings(source)
    return any(_meet(x.where, y.where) for x in written for y in read)


def _meet(first: np.ndarray | Place, second: np.ndarray | Place) -> bool:
    if isinstance(first, np.ndarray):
        if isinstance(second, np.ndarray):
            return may_overlap(first, second)
        first, second = second, first
    if isinstance(second, np.ndarray):
        return (mapping := mapping_of(second)) is not None and _meet(first, place_of(mapping))
    if (first.format == "zarr") != (second.format == "zarr"):
        return False
    return not (
        _differ(first.file, second.file)
        or _differ(first.file_bytes, second.file_bytes)
        or max(first.start, second.start) >= min(first.stop, second.stop)
        or (first.format == second.format and _differ(first.member, second.member))
    )


def _differ(first: Hashable, second: Hashable) -> bool:
    return first is not None and second is not None and first != second
