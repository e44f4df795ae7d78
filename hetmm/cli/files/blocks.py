"""One pass over an array of any size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

_ENTRIES = 1 << 22


def boxes(data: Any, entries: int = _ENTRIES) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `data` once. Each takes whole chunks, as many as fit in `entries`."""
    if 0 in data.shape:
        return
    edges = list(getattr(data, "chunks", None) or [1] * len(data.shape))
    for axis in reversed(range(len(edges))):
        edges[axis] = min(data.shape[axis], edges[axis] * max(1, entries // math.prod(edges)))
    yield from itertools.product(
        *(
            [slice(start, start + edge) for start in range(0, length, edge)]
            for length, edge in zip(data.shape, edges, strict=True)
        )
    )
