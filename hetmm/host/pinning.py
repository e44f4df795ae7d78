"""Remembers which of the host's memory is pinned, so that any array within it is recognised."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Allocation:
    pinning: str
    """Names the devices that can copy it directly."""
    memory: weakref.ref[np.ndarray]
    start: int
    stop: int


allocations: dict[int, Allocation] = {}
"""By start address."""


def remember(pinning: str, memory: np.ndarray) -> None:
    """Until it is freed."""
    start = memory.ctypes.data
    forget = weakref.ref(memory, lambda _: allocations.pop(start, None))
    allocations[start] = Allocation(pinning, forget, start, start + memory.nbytes)


def allocation_of(array: object) -> Allocation | None:
    if not (allocations and isinstance(array, np.ndarray)):
        return None
    address = array.ctypes.data
    return next((x for x in allocations.copy().values() if x.start <= address < x.stop), None)


def pinning_for(*arrays: object) -> str | None:
    """That which all of them have, if there is one."""
    if not allocations:
        return None
    found = {each.pinning if each else None for each in map(allocation_of, arrays)}
    return found.pop() if len(found) == 1 else None
