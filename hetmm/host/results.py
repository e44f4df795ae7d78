"""Memory for large results, used again once the caller has dropped the last.

The system zeroes every new page as it is first touched, which takes about as long as a GPU takes
to compute and return that page. A loop that keeps making results need not pay that each time.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import weakref
from collections import deque

import numpy as np

_LEAST_BYTES = 32 << 20

# A Python that was built against an old C library, as conda-forge's is, lacks Linux's constant.
_MADV_FREE = 8 if sys.platform == "linux" else getattr(mmap, "MADV_FREE", 0)


class Region(mmap.mmap):
    """Anonymous memory that holds a result, as its type tells on any system."""


class ResultMemory:
    """It holds one spare region at most, whose pages the system may take back if it runs short."""

    def __init__(self) -> None:
        self._spare: deque[Region] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes < _LEAST_BYTES or dtype.kind not in "biufc" or not _MADV_FREE:
            return np.empty(shape, dtype)
        try:
            region = self._spare_for(size_bytes) or _new_region(size_bytes)
        except (OSError, OverflowError):
            return np.empty(shape, dtype)  # which raises the usual error, if it fails too
        memory = np.frombuffer(region, dtype, math.prod(shape))  # every view refers to this array
        weakref.finalize(memory, _retire, region, weakref.ref(self._spare)).atexit = False
        return memory.reshape(shape)

    def clear(self) -> None:
        """Drop the spare region, and let those in use be freed when they are dropped."""
        self._spare = deque(maxlen=1)

    def _spare_for(self, size_bytes: int) -> Region | None:
        with contextlib.suppress(IndexError):
            region = self._spare.pop()
            if size_bytes <= len(region) <= size_bytes * 5 // 4:
                return region
        return None


def _new_region(size_bytes: int) -> Region:
    region = Region(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def _retire(region: Region, owner: weakref.ref[deque[Region]]) -> None:
    if (spare := owner()) is not None:
        with contextlib.suppress(OSError):  # then it is simply unmapped
            region.madvise(_MADV_FREE)
            spare.append(region)
