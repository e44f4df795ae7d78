"""The launches of leaves.cl and its parts, which work on a matrix that stays on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.matrices import EVERY, RUN, Diagonals
from hetmm.engines.opencl.kernels.multiply import capability
from hetmm.engines.opencl.kernels.programs import EntryPoint, Launch, load_program

FILES = ("leaves.cl",)
GROUP_SIZES = (256, 64)
"""Best first. A device may allow a kernel only the smaller."""

ENTERED_NONFINITE, LEFT_NONFINITE, WAIT_EXPIRED = STATUS_WORDS = range(3)

PATIENCE = 200_000
"""Looks at another work-group's post: about 0.1 s, where a few looks are the rule."""

_VIEW = None, np.uint64, np.int32, np.int32, np.uint32, np.uint32, np.uint32
_BAND = *_VIEW, None, np.uint32, np.uint32, np.uint32, None
_POSTS_BYTES = 2 * 8 * (3 + 64)  # for each 256 rows, in LU. QR needs less, but for two more
_MOST_REFLECTING = 256  # work-groups, since each reads the posts of them all
_ROOTS = 8  # as in secular.cl
_FAR = 2**30  # beyond any diagonal


class View(NamedTuple):
    """VIEW_ARGUMENTS in views.cl. It counts in entries."""

    buffer: cl.Buffer
    origin: int
    down: int
    across: int
    rows: int
    columns: int
    conjugated: bool = False

    def diagonal(self) -> View:
        """As one column."""
        return self._replace(down=self.down + self.across, columns=1)

    def backwards(self, columns_too: bool) -> View:
        """With its rows in reverse order."""
        buffer, origin, down, across, rows, columns, conjugated = self
        origin += (rows - 1) * down + (columns - 1) * across * columns_too
        across = -across if columns_too else across
        return View(buffer, origin, -down, across, rows, columns, conjugated)


class Notes(NamedTuple):
    """The small buffers of one run. `status` and `posts` must begin as zeros."""

    status: cl.Buffer
    pivots: cl.Buffer
    places: cl.Buffer
    bids: cl.Buffer
    posts: cl.Buffer
    sums: cl.Buffer

    @staticmethod
    def sizes_bytes(rows: int) -> list[int]:
        """For a matrix of so many rows."""
        least, most = (-(-rows // size) for size in GROUP_SIZES)
        sums_bytes = 1024 * (min(least, _MOST_REFLECTING) + 1)
        traded = 32 * most, _POSTS_BYTES * (least + 2), sums_bytes
        return [4 * len(STATUS_WORDS), 4 * rows, 4 * rows, *traded]


def macros_for(dtype: np.dtype, group_size: int, capability: int, on_cpu: bool) -> dict[str, int]:
    """Two squares must fit the 32 KiB of local memory that every device has."""
    is_complex = int(dtype.kind == "c")
    return {
        "REAL_BYTES": dtype.itemsize >> is_complex,
        "WHOLE": 0,
        "COMPLEX": is_complex,
        "SIDE": 16 if dtype.itemsize == 16 or group_size < 256 else 32,
        "GROUP_SIZE": group_size,
        "CAPABILITY": capability,
        "ON_CPU": int(on_cpu),
    }


class Leaves:
    """The built kernels for one type. Their launches are for one thread to enqueue, in order."""

    def __init__(self, context: cl.Context, dtype: np.dtype, group_size: int) -> None:
        device, level = context.devices[0], capability(context.devices[0])
        macros = macros_for(dtype, group_size, level, bool(device.type == cl.device_type.CPU))
        program = load_program(context, FILES, macros)

        def entry(name: str, *types: type | None) -> EntryPoint:
            return EntryPoint(program, name, types, group_size)

        self.dtype, self.side, self.group_size = dtype, macros["SIDE"], group_size
        self.groups_together = device.max_compute_units if level and group_size == 256 else 0
        """How many work-groups may wait for one another. Only NVIDIA's are known to run at once."""
        self.patience = PATIENCE
        self.units = device.max_compute_units
        self.brief_terms = self.units << 20
        """`subtract` does so many in less time than a multiply kernel's three launches take."""
        word, real = np.uint32, np.finfo(dtype).dtype.type
        self._bands = {True: entry("enter", *_BAND), False: entry("leave", *_BAND)}
        self._assign = entry("assign", *_VIEW * 2, real, real, np.int32, np.int32)
        self._gather = entry("gather", *_VIEW, None, word)
        self._column_norms = entry("column_norms", *_VIEW, None)
        self._cholesky = entry("cholesky", *_VIEW)
        self._subtract = entry("subtract", *_VIEW * 3)
        self._substitute = entry("substitute", *_VIEW * 2, word)
        self._interchange = entry("interchange", *_VIEW, None, word, word, word)
        self._pivot_step = entry("pivot_step", *_VIEW, None, word, None, None)
        self._pivot_leaf = entry("pivot_leaf", *_VIEW, None, word, None, word, word, None)
        self._reflect_step = entry("reflect_step", *_VIEW * 3, None)
        self._reflect_leaf = entry("reflect_leaf", *_VIEW * 3, None, word, word, None)
        self._reduce_step = entry("reduce_step", *_VIEW * 2, word)
        self._reduce_product = entry("reduce_product", *_VIEW * 2, word)
        self._roots = entry("secular_roots", *_VIEW, word, real)
        self._weights = entry("secular_weights", *_VIEW, word)
        self._vectors = entry("secular_vectors", *_VIEW, word, *_VIEW, word)

    def move(
        self, band: View, inward: bool, dense: cl.Buffer, form: Sequence[int], notes: Notes
    ) -> Launch:
        """Between a band and a dense copy. `form` is `rows_first`, `narrow` and `part`."""
        items = self._items(band.rows, band.columns)
        return Launch(self._bands[inward], items, *band, dense, *form, notes.status)

    def assign(
        self,
        c: View,
        a: View | None,
        factor: float = 1,
        diagonals: Diagonals = EVERY,
        shift: float = 0,
    ) -> Launch:
        """c = factor·a + shift·I, on those diagonals."""
        least, most = max(diagonals[0], -_FAR), min(diagonals[1], _FAR)
        given = *c, *(a or c._replace(rows=0)), factor, shift, least, most
        return Launch(self._assign, self._items(c.rows, c.columns), *given)

    def gather(self, c: View, parts: cl.Buffer, count: int) -> Launch:
        return Launch(self._gather, c.rows * c.columns, *c, parts, count)

    def column_norms(self, a: View, norms: cl.Buffer) -> Launch:
        return Launch(self._column_norms, a.columns, *a, norms)

    def subtract(self, c: View, a: View, b: View) -> Launch:
        return Launch(self._subtract, self._items(c.rows, c.columns), *c, *a, *b)

    def cholesky(self, u: View) -> Launch:
        return Launch(self._cholesky, 1, *u)

    def substitute(self, t: View, b: View, lower: bool, unit: bool) -> Launch:
        """An upper triangle is a lower one that is read backwards."""
        if not lower:
            t, b = t.backwards(columns_too=True), b.backwards(columns_too=False)
        return Launch(self._substitute, self._items(1, b.columns), *t, *b, unit)

    def interchange(self, b: View, rows: range, backward: bool, notes: Notes) -> Launch:
        """Those of these `rows`. The view has all the rows of its matrix."""
        given = notes.pivots, rows.start, rows.stop, backward
        return Launch(self._interchange, self._items(1, b.columns), *b, *given)

    def lu(self, a: View, first: int, notes: Notes) -> list[Launch]:
        """Of at most `side` columns, from row `first` of the matrix. They interchange nothing."""
        if a.rows <= self.groups_together * self.group_size:
            given = notes.pivots, first, notes.posts, first + 1, self.patience, notes.status
            return [Launch(self._pivot_leaf, a.rows, *a, *given)]
        step = Launch(self._pivot_step, a.rows, *a, notes.pivots, first, notes.places, notes.bids)
        return [
            step,
            *(Launch(self._pivot_step, a.rows, offset=(j + 1,)) for j in range(a.columns)),
        ]

    def qr(self, a: View, r: View, triangle: View, stamp: int, notes: Notes) -> list[Launch]:
        """Of at most `side` columns. They use a stamp each, and no stamp may recur in a run."""
        if a.rows <= 2 * self.groups_together * self.group_size:
            given = notes.posts, stamp, self.patience, notes.status
            return [Launch(self._reflect_leaf, -(-a.rows // 2), *a, *r, *triangle, *given)]
        items = min(-(-a.rows // GROUP_SIZES[0]), _MOST_REFLECTING) * self.group_size
        later = (Launch(self._reflect_step, items, offset=(j + 1,)) for j in range(a.columns))
        return [Launch(self._reflect_step, items, *a, *r, *triangle, notes.sums), *later]

    def reduce(self, a: View, work: View, stride: int) -> list[Launch]:
        """Of RUN columns, or all that are left."""
        launches = [Launch(self._reduce_step, a.rows, *(given := (*a, *work, stride)))]
        for j in range(min(RUN, a.rows - 1)):
            groups = max(1, -(-((a.rows - j - 1) // stride + 2 * j) // (self.side // 4)))
            items, arguments = groups * self.group_size, () if j else given
            launches.append(Launch(self._reduce_product, items, *arguments, offset=(j,)))
            launches.append(Launch(self._reduce_step, a.rows, offset=(j + 1,)))
        return launches

    def find_roots(self, table: View, count: int, reach: float) -> list[Launch]:
        roots = Launch(self._roots, -(-count // _ROOTS) * self.group_size, *table, count, reach)
        return [roots, Launch(self._weights, count, *table, count)]

    def make_vectors(self, table: View, count: int, u: View, rotations: int) -> Launch:
        return Launch(self._vectors, u.columns, *table, count, *u, rotations)

    def _items(self, rows: int, columns: int) -> int:
        return -(-rows // self.side) * -(-columns // self.side) * self.group_size
