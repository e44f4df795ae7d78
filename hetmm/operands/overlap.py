"""Whether arguments share their storage."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from hetmm.operands.maps import Mapping, borrower, mapping_of
from hetmm.operands.storage import Holding, Place, place_of
from hetmm.operands.stores import Store

_OVERLAP_SEARCH_STEPS: Any = 10_000


def may_overlap(out: Any, operand: Any) -> bool:
    """Whether writing to `out` could change `operand`. When in doubt, it could."""
    if isinstance(out, Store) or isinstance(operand, Store):
        return _stores_overlap(out, operand)
    if out.base is None and operand.base is None:
        return out is operand
    if _in_separate_maps(out, operand):
        return _meet(place_of(out), place_of(operand))
    try:
        return bool(np.shares_memory(out, operand, max_work=_OVERLAP_SEARCH_STEPS))
    except np.exceptions.TooHardError:
        return True


def files_mapped_twice(mappings: Iterable[Mapping]) -> list[set[int]]:
    """The `id`s of the mappings, for each file that may be behind more than one of them."""
    distinct = {id(x): x for x in mappings}
    nameless = {x.file_bytes for x in distinct.values() if x.inode is None}
    files: dict[Hashable, set[int]] = defaultdict(set)
    for key, x in distinct.items():
        unknown = None in nameless or x.file_bytes in nameless
        files[x.file_bytes if unknown else (x.inode, x.device)].add(key)
    return [keys for keys in files.values() if len(keys) > 1]


def _in_separate_maps(out: np.ndarray, operand: np.ndarray) -> bool:
    """The system is asked only if both are in memory that NumPy did not allocate."""
    root = borrower(out)
    if root is None or (other := borrower(operand)) is None or other is root:
        return False
    if not ((first := mapping_of(out)) and (second := mapping_of(operand))):
        return False
    return first != second or first.origin is None


def _stores_overlap(out: Any, operand: Any) -> bool:
    target, source = (x.given if isinstance(x, Store) else x for x in (out, operand))
    if target is source:
        return True
    written = _holdings(out)
    # One that has no room for its entries reduces them, and may well consult an operand to do so.
    if sum(each.entries for each in written) < math.prod(out.shape):
        return False
    read = _holdings(operand)
    return any(_meet(x.where, y.where) for x in written for y in read)


def _holdings(value: np.ndarray | Store) -> list[Holding]:
    return value.holdings if isinstance(value, Store) else [Holding(value, value.size)]


def _meet(first: np.ndarray | Place | None, second: np.ndarray | Place | None) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return may_overlap(first, second)
    first, second = (place_of(x) if isinstance(x, np.ndarray) else x for x in (first, second))
    if first is None or second is None:
        return False
    if (first.format == "zarr") != (second.format == "zarr"):
        return False
    return not (
        _differ(first.file, second.file)
        or _differ(first.device, second.device)
        or _differ(first.file_bytes, second.file_bytes)
        or max(first.start, second.start) >= min(first.stop, second.stop)
        or (first.format == second.format and _differ(first.member, second.member))
    )


def _differ(first: Hashable, second: Hashable) -> bool:
    return first is not None and second is not None and first != second
