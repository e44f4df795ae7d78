"""Sorts queued products into waves that are free of one another, and a wave into groups."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hetmm.batch.queued import Queued
from hetmm.operands.arguments import Argument, narrow_name, summed_in
from hetmm.operands.call import Product
from hetmm.operands.maps import Mapping, mapping_of
from hetmm.operands.overlap import files_mapped_twice
from hetmm.operands.sink import Sink
from hetmm.operands.sources import ListStack
from hetmm.planning.shapes import Problem, Side

_PAST_ALL_ADDRESSES = 1 << 63

_MANY = 4
"""An operand of this many products is worth a launch of its own, to be uploaded only once."""


@dataclass(frozen=True)
class Group:
    """Products of one shape and type."""

    products: list[Queued]
    shared: Hashable | None
    """The side and footing of an operand that they all have, and other groups may."""

    def problem(self, precision: str) -> Problem:
        first = self.products[0]
        (m, k), n, dtype = first.a.shape, first.b.shape[1], summed_in(first.dtype)
        left, right = (self._side(index, dtype) for index in range(2))
        return Problem(
            m,
            n,
            k,
            dtype.name,
            dtype.itemsize,
            count=len(self.products),
            precision=precision,
            suits_blas=False,
            stackable=len(self.products) == 1 or left.stacked or right.stacked,
            fewest_launches=True,
            left=left,
            right=right,
            narrow_result=narrow_name(first.dtype, dtype),
        )

    def product(self, problem: Problem) -> Product:
        first, products = self.products[0], self.products
        left, right = [each.a for each in products], [each.b.T for each in products]
        out = ListStack([np.asarray(each.out) for each in products], None, repeats=False)
        return Product(
            problem,
            self._source(left, 0, problem.left),
            self._source(right, 1, problem.right),
            Sink(out, summed_in(first.dtype), first.dtype),
        )

    def _source(self, matrices: list[np.ndarray], index: int, side: Side) -> ListStack:
        """One matrix has one name in every group, so that it is uploaded once."""
        first = self.products[0]
        name = id(first) if side.stacked else first.footings[index]
        return ListStack(matrices, (index, name, matrices[0].dtype), repeats=not side.stacked)

    def _side(self, index: int, summed: np.dtype) -> Side:
        first = self.products[0]
        footing, dtype = first.footings[index], (first.a, first.b)[index].dtype
        stacked = any(each.footings[index] != footing for each in reversed(self.products))
        shared = self.shared == (index, footing)
        return Side(stacked, shared=shared, narrow=narrow_name(dtype, summed))


def waves(products: Sequence[Queued]) -> list[list[Queued]]:
    """Running the waves in turn, each in any order, equals running the products in order.

    A store may hold anything, so a product that has one is a wave of its own.
    """
    result: list[list[Queued]] = []
    for in_memory, run in itertools.groupby(products, lambda each: bool(each.footings)):
        members = list(run)
        result += _waves_in_memory(members) if in_memory else ([each] for each in members)
    return result


def _waves_in_memory(products: Sequence[Queued]) -> list[list[Queued]]:
    """Arrays whose spans of memory overlap, directly or through others, count as one place.

    So do all the views of a file that is mapped twice.
    """
    spans = np.array([footing[:2] for each in products for footing in each.footings], np.uint64)
    mapped = _mappings(products)
    files = enumerate(files_mapped_twice(mapped.values()), _PAST_ALL_ADDRESSES)
    homes = {key: home for home, keys in files for key in keys}
    for row, mapping in mapped.items():
        if home := homes.get(id(mapping)):
            spans[row] = home, home + 1
    order = np.argsort(spans[:, 0], kind="stable")
    starts, reach = spans[order, 0], np.maximum.accumulate(spans[order, 1])
    places = np.empty(len(spans), int)
    places[order] = np.cumsum(np.concatenate(([False], starts[1:] >= reach[:-1])))

    written, used = [0] * len(spans), [0] * len(spans)  # the waves up to the last that does so
    result: list[list[Queued]] = []
    for each, (a, b, out) in zip(products, places.reshape(-1, 3).tolist(), strict=True):
        wave = max(written[a], written[b], used[out])
        if wave == len(result):
            result.append([])
        result[wave].append(each)
        written[out] = wave + 1
        for place in (a, b, out):
            used[place] = max(used[place], wave + 1)
    return result


def _mappings(products: Sequence[Queued]) -> dict[int, Mapping]:
    """By the place among all `a`, `b` and `out`. None matters unless a result is in a file."""
    if not any(mapping_of(each.out) for each in products):
        return {}
    arrays = (Argument(x).data for each in products for x in (each.a, each.b, each.out))
    return {row: mapping for row, array in enumerate(arrays) if (mapping := mapping_of(array))}


def groups(wave: Sequence[Queued]) -> list[Group]:
    """The groups of those that can be stacked. Those that share an operand are neighbours."""
    stackable = [each for each in wave if each.kind is not None]
    uses = Counter((side, each.footings[side]) for each in stackable for side in range(2))
    members: dict[Hashable, dict[Hashable, list[Queued]]] = defaultdict(lambda: defaultdict(list))
    for each in stackable:
        operand = max((0, each.footings[0]), (1, each.footings[1]), key=uses.__getitem__)
        members[operand if uses[operand] >= _MANY else None][each.kind].append(each)
    return [Group(x, shared) for shared, kinds in members.items() for x in kinds.values()]
