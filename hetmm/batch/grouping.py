"""Sorts queued products into waves that are free of one another, and a wave into groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hetmm.batch.entries import Entry
from hetmm.operands.call import summed_in
from hetmm.planning.shapes import Problem, Side

_MANY = 4
"""An operand of this many products is worth a launch of its own, to be uploaded only once."""


@dataclass(frozen=True)
class Group:
    """Products of one shape and type."""

    entries: list[Entry]
    shared: Hashable | None
    """The side and footing of an operand that they all have, and other groups may."""

    def problem(self, precision: str) -> Problem:
        first = self.entries[0]
        (m, k), n, dtype = first.a.shape, first.b.shape[1], summed_in(first.dtype)
        left, right = (self._side(index) for index in range(2))
        return Problem(
            *(m, n, k, dtype.name, dtype.itemsize, len(self.entries), precision),
            in_place=False,
            stackable=len(self.entries) == 1 or left.stacked or right.stacked,
            fewest_launches=True,
            left=left,
            right=right,
        )

    def names(self, index: int) -> Sequence[Hashable]:
        """One for each left (0) or right (1) operand, equal only if the whole group has the same.

        A launch may take one matrix for all its products on one side, but not on both.
        """
        first = self.entries[0]
        if self._side(index).stacked:
            return [id(entry) for entry in self.entries]
        return [(first.footings[index], (first.a, first.b)[index].dtype)] * len(self.entries)

    def _side(self, index: int) -> Side:
        footing = self.entries[0].footings[index]
        stacked = any(entry.footings[index] != footing for entry in reversed(self.entries))
        return Side(stacked, shared=self.shared == (index, footing))


def waves(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Running the waves in turn, each in any order, equals running the entries in order.

    Arrays whose spans of memory overlap, directly or through others, count as one place.
    """
    if not entries:
        return []
    spans = np.array([footing[:2] for entry in entries for footing in entry.footings], np.uint64)
    order = np.argsort(spans[:, 0], kind="stable")
    starts, reach = spans[order, 0], np.maximum.accumulate(spans[order, 1])
    places = np.empty(len(spans), int)
    places[order] = np.cumsum(np.concatenate(([False], starts[1:] >= reach[:-1])))

    written, used = [0] * len(spans), [0] * len(spans)  # the waves up to the last that does so
    result: list[list[Entry]] = []
    for entry, (a, b, out) in zip(entries, places.reshape(-1, 3).tolist(), strict=True):
        wave = max(written[a], written[b], used[out])
        if wave == len(result):
            result.append([])
        result[wave].append(entry)
        written[out] = wave + 1
        for place in (a, b, out):
            used[place] = max(used[place], wave + 1)
    return result


def groups(wave: Sequence[Entry]) -> list[Group]:
    """The groups of the entries that can be stacked. Those that share an operand are neighbours."""
    stackable = [entry for entry in wave if entry.kind is not None]
    uses = Counter((side, entry.footings[side]) for entry in stackable for side in range(2))
    members: dict[Hashable, dict[Hashable, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in stackable:
        operand = max((0, entry.footings[0]), (1, entry.footings[1]), key=uses.__getitem__)
        members[operand if uses[operand] >= _MANY else None][entry.kind].append(entry)
    return [Group(each, shared) for shared, kinds in members.items() for each in kinds.values()]
