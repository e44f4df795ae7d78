"""Sorts queued products into waves that are free of one another, and a wave into groups."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hetmm.batch.queued import Form, Queued
from hetmm.host.scattered import Matrices, Scattered
from hetmm.operands.arguments import Argument, narrow_name, summed_in
from hetmm.operands.call import Product
from hetmm.operands.maps import Mapping, mapping_of
from hetmm.operands.overlap import files_mapped_twice
from hetmm.operands.sink import Sink
from hetmm.operands.sources import ListStack, suits_blas
from hetmm.planning.shapes import Problem, Side

_PAST_ALL_ADDRESSES = 1 << 64

_MANY = 4
"""An operand of this many products is worth a launch of its own, to be uploaded only once."""


@dataclass(frozen=True)
class Group:
    """Products of one shape and type."""

    products: list[Queued]
    shared: Hashable | None
    """The side, address and layout of an operand that they all have, and other groups may."""

    def problem(self, precision: str) -> Problem:
        first, sides = self.products[0], []
        for side in range(2):
            operand = _operand(first, side)
            stacked = any(_operand(each, side) != operand for each in reversed(self.products))
            sides.append((stacked, self.shared == operand))
        return _problem(first.form, len(self.products), precision, *sides)

    def stacks(self, problem: Problem) -> list[Matrices] | None:
        """A, B and C for the direct path, if the copying threads can take them as they lie."""
        *arrays, forms, addresses, _, _ = zip(*self.products, strict=True)
        if forms.count(form := forms[0]) < len(forms) or form.dtype.char not in "fd":
            return None
        starts = np.fromiter(itertools.chain(*addresses), np.int64).reshape(-1, 3).T
        firsts, size = [np.asarray(each[0]) for each in arrays], form.dtype.itemsize
        is_plain = all(suits_blas(x, form.dtype) for x in firsts) and firsts[2].strides[1] == size
        is_as_added = [(x.shape, x.strides, x.dtype) for x in firsts] == list(form.layouts)
        if not (is_plain and is_as_added) or (starts % size).any():
            return None
        stacked = problem.left.stacked, problem.right.stacked, problem.count > 1
        return [
            Scattered(first[np.newaxis], start - start[0], owners) if is_stack else first
            for first, start, owners, is_stack in zip(firsts, starts, arrays, stacked, strict=True)
        ]

    def product(self, problem: Problem, signature: Hashable) -> Product:
        first, products = self.products[0], self.products
        left, right = [each.a for each in products], [each.b.T for each in products]
        out = ListStack([np.asarray(each.out) for each in products], None, repeats=False)
        return Product(
            problem,
            self._source(left, 0, problem.left),
            self._source(right, 1, problem.right),
            Sink(out, summed_in(first.form.dtype), first.form.dtype),
            form=signature,
            signature=signature,
        )

    def _source(self, matrices: list[np.ndarray], index: int, side: Side) -> ListStack:
        """One matrix has one name in every group, so that it is uploaded once."""
        first = self.products[0]
        name = id(first) if side.stacked else _operand(first, index)
        return ListStack(matrices, (index, name), repeats=not side.stacked)


@functools.lru_cache(256)
def _problem(form: Form, count: int, precision: str, *sides: tuple[bool, bool]) -> Problem:
    """For each side: whether it is stacked, and whether it is shared."""
    dtype, ((m, k), (_, n), _) = summed_in(form.dtype), (layout[0] for layout in form.layouts)
    left, right = (
        Side(stacked, shared=shared, narrow=narrow_name(layout[2], dtype))
        for (stacked, shared), layout in zip(sides, form.layouts, strict=False)
    )
    return Problem(
        m,
        n,
        k,
        dtype.name,
        dtype.itemsize,
        count=count,
        precision=precision,
        suits_blas=False,
        stackable=count == 1 or left.stacked or right.stacked,
        fewest_launches=True,
        left=left,
        right=right,
        narrow_result=narrow_name(form.dtype, dtype),
    )


def _operand(product: Queued, side: int) -> Hashable:
    """Equal where two products have the same matrix on that side."""
    return side, product.addresses[side], product.form.layouts[side]


def waves(products: Sequence[Queued]) -> list[list[Queued]]:
    """Running the waves in turn, each in any order, equals running the products in order.

    A store may hold anything, so a product that has one is a wave of its own.
    """
    result: list[list[Queued]] = []
    for in_memory, run in itertools.groupby(products, lambda each: bool(each.addresses)):
        members = list(run)
        result += _waves_in_memory(members) if in_memory else ([each] for each in members)
    return result


def _waves_in_memory(products: Sequence[Queued]) -> list[list[Queued]]:
    """Arrays whose spans of memory overlap, directly or through others, count as one place.

    So do all the views of a file that is mapped twice.
    """
    starts, stops = list[int](), list[int]()
    for each in products:
        (x, y, z), (x0, x1, y0, y1, z0, z1) = each.addresses, each.form.reaches
        starts += x + x0, y + y0, z + z0
        stops += x + x1, y + y1, z + z1
    if mapped := _mappings(products):
        files = enumerate(files_mapped_twice(mapped.values()), _PAST_ALL_ADDRESSES)
        homes = {key: home for home, keys in files for key in keys}
        for row, mapping in mapped.items():
            if home := homes.get(id(mapping)):
                starts[row], stops[row] = home, home + 1
    places, place, reach = [0] * len(starts), -1, 0
    for row in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[row] >= reach:
            place += 1
        if stops[row] > reach:
            reach = stops[row]
        places[row] = place
    lefts, rights, results = places[0::3], places[1::3], places[2::3]
    if len(distinct := set(results)) == len(results) and distinct.isdisjoint(lefts + rights):
        return [list(products)]

    written, used = [0] * len(places), [0] * len(places)  # the waves up to the last that does so
    result: list[list[Queued]] = []
    for each, a, b, out in zip(products, lefts, rights, results, strict=True):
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
    if not any(mapping_of(each.out) for each in products if each.borrows):
        return {}
    arrays = (Argument(x).data for each in products for x in (each.a, each.b, each.out))
    return {row: mapping for row, array in enumerate(arrays) if (mapping := mapping_of(array))}


def groups(wave: Sequence[Queued]) -> list[Group]:
    """The groups of those that can be stacked. Those that share an operand are neighbours."""
    stackable = [each for each in wave if each.kind is not None]
    uses = [Counter([each.addresses[side] for each in stackable]) for side in range(2)]
    members: dict[Hashable, dict[Hashable, list[Queued]]] = defaultdict(lambda: defaultdict(list))
    for each in stackable:
        left, right = uses[0].get(each.addresses[0], 0), uses[1].get(each.addresses[1], 0)
        shared = _operand(each, int(right > left)) if left >= _MANY or right >= _MANY else None
        members[shared][each.kind].append(each)
    return [Group(x, shared) for shared, kinds in members.items() for x in kinds.values()]
