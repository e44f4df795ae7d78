"""The cuts of one dimension into leaves. A span is worked out when it is asked for."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hetmm.planning.shapes import halves, nth_piece, pieces_under


@dataclass(frozen=True, slots=True)
class Spans:
    """`range(length)` in `count` nearly equal spans, of which the first is the longest."""

    length: int
    count: int = 1
    by_halving: bool = True
    """They are halves of halves, or else the pieces that `divide` gives."""

    @classmethod
    def under(cls, length: int, limit: int) -> Spans:
        """Those that `divide_under` gives."""
        return cls(length, pieces_under(length, limit), by_halving=False)

    def halved(self) -> Spans:
        return Spans(self.length, min(2 * self.count, self.length))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> range:
        span, index = range(self.length), range(self.count)[index]
        if self.count == self.length:
            return span[index : index + 1]
        if not self.by_halving:
            return nth_piece(span, self.count, index)
        for level in reversed(range(self.count.bit_length() - 1)):
            span = halves(span)[index >> level & 1]
        return span

    def __iter__(self) -> Iterator[range]:
        return map(self.__getitem__, range(self.count))

    def lengths(self) -> Counter[int]:
        """How many there are of each length, longest first."""
        if self.by_halving:
            size, longer = divmod(self.length, self.count)
            return +Counter({size + 1: longer, size: self.count - longer})
        found, index = Counter[int](), 0
        while index < self.count:
            size = len(self[index])
            stop = bisect.bisect(range(self.count), -size, index, key=lambda i: -len(self[i]))
            found[size], index = stop - index, stop
        return found

    def touching(self, span: range) -> Iterator[range]:
        if self.count == 1:
            return iter((range(self.length),))
        indices = range(self.count)
        first = bisect.bisect(indices, span.start, key=lambda i: self[i].stop)
        stop = bisect.bisect_left(indices, span.stop, key=lambda i: self[i].start)
        return map(self.__getitem__, indices[first:stop])
