"""A device as the place of a routine's matrices. They go up once, and are updated where they lie.

All the arithmetic is enqueued in order on one queue. Between launches, and whenever it must wait,
the thread moves bands along, so that they cross while the device works.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.matrices import EVERY, Diagonals, Matrix, Outcome, Part, Routine
from hetmm.engines.opencl.bands import Bands, Stored
from hetmm.engines.opencl.commands import Commands
from hetmm.engines.opencl.kernels import leaves
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.leaves import Notes, View
from hetmm.engines.opencl.kernels.multiply import Kernel, Layout, Panel, Target
from hetmm.engines.opencl.kernels.programs import Launch
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.methods import Toolkit
from hetmm.engines.opencl.transfers import Transfers
from hetmm.engines.opencl.waiting import Idling
from hetmm.engines.protocol import MULTIPLY, PREPARE
from hetmm.planning.residence import Residence, deepest
from hetmm.profiles.kernels import LEAVES, round_up

_TRIANGLE = 128  # the rows of a leaf of Cholesky, or of a triangular solve
_THIN = 64  # an update of so few columns would leave most of a multiply kernel's patch idle
_PATCH = 128  # about the edge of that
_DEEP, _LEAST_SLICE = 3, 256  # an update whose k is so many times its edges is cut into slices

# These bound how long the device stays busy with a call that was cancelled.
_COMMANDS_AHEAD, _SECONDS_AHEAD = 384, 0.25


def buffers_for(routine: Routine, plan: Residence) -> list[tuple[str, int, int]]:
    """The role, size and number of those that `Resident` takes, in its order."""
    sizes = [plan.panel_bytes, plan.panel_bytes, plan.scratch_bytes]
    sizes += [*Notes.sizes_bytes(max(x.shape[0] for x in routine.operands)), *plan.matrix_bytes]
    return [("band", plan.band_bytes, plan.bands), *(("scratch", x, 1) for x in sizes)]


class Resident:
    """Lasts for one routine."""

    def __init__(
        self,
        plan: Residence,
        kernels: Toolkit,
        slots: Sequence[Sequence[Slot]],
        commands: Commands,
        transfers: Transfers,
        idling: Idling,
        check: Callable[[], None],
    ) -> None:
        self._plan, self._kernels, self._leaves = plan, kernels, kernels.leaves
        self._commands, self._idling, self._check = commands, idling, check
        self._timed = commands.meter.intervals is not None
        """Timing a launch takes as long as a small one does, so only a trace is worth it."""
        self._queue = commands.multiply[0] if self._timed else commands.untimed[0]
        staging, *others = slots
        self._left, self._right, self._scratch, *buffers = (slot.buffer for (slot,) in others)
        notes = len(Notes._fields)
        self._notes, self._buffers = Notes(*buffers[:notes]), buffers[notes:]
        self._bands = Bands(commands, transfers, self._leaves, self._notes, staging)
        self._paired = self._leaves.dtype.kind == "c"
        self._after: list[cl.Event] = []
        """What the next launch must await."""
        self._last: list[cl.Event] = []
        self._flops = commands.meter.flops
        self._pivoted = self._reflected = 0
        """The columns of LU, and of QR, that have been launched."""

    def run(self, routine: Routine) -> Outcome:
        commands, bands, notes, queue = self._commands, self._bands, self._notes, self._queue
        for buffer in notes.status, notes.posts:
            cl.enqueue_copy(queue, buffer, np.zeros(buffer.size, np.uint8))
        if routine.pivots is not None:
            cl.enqueue_copy(queue, notes.pivots, routine.pivots)
        queue.finish()  # kernels on other queues write to `status`
        stores = [bands.add(*each) for each in zip(routine.operands, self._buffers, strict=True)]
        matrices = [Matrix(self, store, *store.operand.shape) for store in stores]
        for matrix in matrices:
            if matrix.store.operand.source is None:
                matrix.store.awaited = max(matrix.rows, matrix.columns)
                self._launch([self._leaves.assign(self._view(matrix), None, shift=1)])

        start = time.perf_counter()
        routine.steps(*matrices)
        for store in stores:
            bands.finished(store, store.operand.shape[0], self._last)
        self._drain()
        if not self._timed:
            commands.meter.spent(MULTIPLY, start)
        while bands.busy or commands.unchecked:
            self._wait()
        finite = bands.end()
        commands.end()
        if isinstance(kernel := self._kernels.guarded, Guarded):
            commands.meter.credit(kernel.refusals(queue), kernel.name, kernel.reserve.name)
        if routine.pivots is not None and self._pivoted:
            cl.enqueue_copy(queue, routine.pivots, notes.pivots)
        status = np.empty(len(leaves.STATUS_WORDS), np.uint32)
        cl.enqueue_copy(queue, status, notes.status)

        if status[leaves.WAIT_EXPIRED]:
            self._leaves.groups_together = 0
            return Outcome.AGAIN
        flushed = bands.extent.smallest < self._kernels.least_magnitude
        if status[leaves.ENTERED_NONFINITE] or flushed or not finite:
            return Outcome.DECLINED
        return Outcome.NONFINITE if status[leaves.LEFT_NONFINITE] else Outcome.DONE

    def cholesky(self, a: Matrix) -> bool:
        if (rows := a.rows) > _TRIANGLE:
            return False
        square = a.part(0, 0, rows, rows)
        launches = [self._leaves.cholesky(self._view(square))]
        if a.columns > rows:
            beside = self._view(a.part(0, rows))
            launches.append(self._leaves.substitute(self._view(square.H), beside, True, False))
        self._launch(launches, LEAVES, rows**2 * a.columns - 2 * rows**3 // 3)
        self._bands.finished(a.store, a.row + rows, self._last)
        return True

    def lu(self, a: Matrix) -> bool:
        """Columns that the arithmetic has yet to reach are interchanged when it does."""
        if a.columns > self._leaves.side:
            return False
        launches, store = self._leaves.lu(self._view(a), a.row, self._notes), a.store
        self._pivoted = a.row + a.columns
        launches.append(self._interchanging(store, 0, store.awaited, range(a.row, self._pivoted)))
        self._launch(launches, LEAVES, a.columns**2 * a.rows - a.columns**3 // 3)
        return True

    def qr(self, a: Matrix, r: Matrix, triangle: Matrix) -> bool:
        if (n := a.columns) > self._leaves.side:
            return False
        views = self._view(a), self._view(r), self._view(triangle)
        launches = self._leaves.qr(*views, self._reflected + 1, self._notes)
        self._reflected += n
        self._launch(launches, LEAVES, 2 * n * n * a.rows - 2 * n**3 // 3)
        return True

    def solve(self, t: Matrix, b: Matrix, lower: bool, unit: bool) -> bool:
        if t.rows > _TRIANGLE:
            return False
        launch = self._leaves.substitute(self._view(t), self._view(b), lower, unit)
        self._launch([launch], LEAVES, t.rows**2 * b.columns)
        return True

    def interchange(self, b: Matrix, backward: bool = False) -> None:
        self._launch(
            [self._leaves.interchange(self._view(b), range(b.rows), backward, self._notes)]
        )

    def read(self, a: Matrix) -> np.ndarray:
        return self._read(self._view(a))

    def read_diagonal(self, a: Matrix) -> np.ndarray:
        return self._read(self._view(a).diagonal())[:, 0]

    def write(self, a: Matrix, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self._leaves.dtype)
        for launch, rows in self._moves(self._view(a), values, inward=True):
            self._drain()
            cl.enqueue_copy(self._queue, self._left, rows)
            self._launch([launch])

    def assign(
        self, c: Matrix, a: Matrix | None = None, factor: float = 1, diagonals: Diagonals = EVERY
    ) -> None:
        source = a and self._view(a)
        if source and source.rows < c.rows:
            source = source._replace(rows=c.rows, down=0)
        self._launch([self._leaves.assign(self._view(c), source, factor, diagonals)])

    def finish(self, a: Matrix) -> None:
        self._queue.flush()
        self._bands.finished(a.store, a.row + a.rows, self._last)

    def column_norms(self, a: Matrix) -> np.ndarray:
        norms = np.empty(a.columns, np.finfo(self._leaves.dtype).dtype)
        self._launch([self._leaves.column_norms(self._view(a), self._left)])
        self._drain()
        cl.enqueue_copy(self._queue, norms, self._left)
        return norms

    def every_other_row(self, a: Matrix, first: int) -> Matrix:
        store = dataclasses.replace(a.store, pitch=2 * a.store.pitch)
        return Matrix(self, store, a.rows // 2, a.columns, 0, first * a.store.pitch)

    def reduce(self, a: Matrix, work: Matrix, stride: int) -> None:
        launches = self._leaves.reduce(self._view(a), self._view(work), stride)
        self._launch(launches, LEAVES, len(launches) * a.rows**2 // stride)

    def find_roots(self, table: Matrix, count: int, reach: float) -> None:
        self._launch(self._leaves.find_roots(self._view(table), count, reach), LEAVES)

    def make_vectors(self, table: Matrix, count: int, u: Matrix, rotations: int) -> None:
        launch = self._leaves.make_vectors(self._view(table), count, self._view(u), rotations)
        self._launch([launch], LEAVES)

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, upper: bool = False) -> None:
        m, n = c.rows, c.columns
        while a.columns > _DEEP * max(m, n, _LEAST_SLICE) and (done := self._in_slices(c, a, b)):
            a, b = a.part(0, done), b.part(done, 0)
        if not (k := a.columns):
            return
        if n <= _THIN or m * n * k <= self._leaves.brief_terms:
            launch = self._leaves.subtract(self._view(c), self._view(a), self._view(b))
            self._launch([launch], LEAVES, k * m * (2 * n - m * upper))
            return
        edge, reals = self._plan.edge, 1 + self._paired
        large = min(m, n, k, edge) >= self._plan.least_guarded
        kernel = self._kernels.guarded if large else self._kernels.plain
        step = min(edge, self._deepest(kernel, min(m, edge), min(n, edge)))
        for l, j in itertools.product(range(0, k, step), range(0, n, edge)):
            depth, width = min(step, k - l), min(edge, n - j)
            right = self._panel(kernel, b.part(l, j, depth, width).T, of_b=True)
            for i in range(0, min(m, j + 1) if upper else m, edge):
                height, crossed = min(edge, m - i), upper and i == j
                left = self._panel(kernel, a.part(i, l, height, depth), of_b=False)
                buffer, origin, pitch, *_ = self._view(c.part(i, j, height, width))
                target = Target(buffer, True, crossed * reals, self._scratch)
                target = target._replace(origin=origin * reals, pitch=pitch * reals)
                flops = depth * height * (2 * width - height * crossed)
                self._launch(kernel.multiply(left, right, target), kernel.name, flops)

    def _in_slices(self, c: Matrix, a: Matrix, b: Matrix) -> int:
        """A small c would leave most of the device idle. So slices of a long k are multiplied as a
        stack, and then summed. Returns how many of the first terms that took, which may be none."""
        kernel, m, n, k = self._kernels.plain, c.rows, c.columns, a.columns
        patches, tile_bytes = -(-m // _PATCH) * -(-n // _PATCH), m * n * self._leaves.dtype.itemsize
        count = min(2 * self._leaves.units // patches, self._scratch.size // tile_bytes)
        k = min(k, self._deepest(kernel, m, n), count * self._plan.edge)
        depth = round_up(-(-k // max(count, 1)), _LEAST_SLICE)
        if not depth or (count := k // depth) < 2:
            return 0
        right = self._panel(kernel, b.part(0, 0, count * depth).T, True, count)
        left = self._panel(kernel, a.part(0, 0, -1, count * depth), False, count)
        launches = kernel.multiply(left, right, Target(self._scratch))
        launches.append(self._leaves.gather(self._view(c), self._scratch, count))
        self._launch(launches, kernel.name, 2 * m * n * count * depth)
        return count * depth

    def _deepest(self, kernel: Kernel, m: int, n: int) -> int:
        """The most terms for which the panels have room."""
        reals, size_bytes = 1 + self._paired, self._plan.panel_bytes
        return deepest(kernel.name, kernel.real.itemsize, max(m, n * reals), size_bytes) // reals

    def _read(self, view: View) -> np.ndarray:
        values = np.empty((view.rows, view.columns), self._leaves.dtype)
        for launch, rows in self._moves(view, values, inward=False):
            self._launch([launch])
            self._drain()
            cl.enqueue_copy(self._queue, rows, self._left)
        return values

    def _moves(
        self, view: View, values: np.ndarray, inward: bool
    ) -> Iterator[tuple[Launch, np.ndarray]]:
        """Some rows at a time, through the left panel's buffer, which is free between updates.

        The steps made these numbers, so inf or NaN among them says nothing of the operands.
        """
        step, notes = (
            self._left.size // values[0].nbytes,
            self._notes._replace(status=self._scratch),
        )
        for top in range(0, view.rows, step):
            rows = values[top : top + step]
            part = view._replace(origin=view.origin + top * view.down, rows=len(rows))
            yield self._leaves.move(part, inward, self._left, (True, False, Part.ALL), notes), rows

    def _drain(self) -> None:
        """Wait for all the arithmetic so far."""
        commands = self._commands
        arithmetic = commands.checked + len(commands.unchecked)
        while commands.checked < arithmetic:
            self._wait()

    def _panel(self, kernel: Kernel, block: Matrix, of_b: bool, slices: int = 1) -> Panel:
        """A left one is negated. upload.cl shows how a complex product is made of real ones."""
        buffer, origin, *_ = self._view(block)
        paired, reals = self._paired, 1 + self._paired
        if of_b:
            signs, row_reals = (0b100 if block.conjugated else 0b010) * paired, reals
        else:
            signs, row_reals = 0b01 if block.conjugated else 0b11, 1
        shape = (
            block.rows * row_reals,
            block.columns // slices * reals,
            not block.transposed,
            row_reals,
        )
        layout = Layout(slices, *shape, 0, origin * reals, block.store.pitch * reals, paired, signs)
        panel = Panel(self._right if of_b else self._left, layout)
        self._launch(kernel.prepare(buffer, panel))
        return panel

    def _view(self, matrix: Matrix) -> View:
        """The next launch will wait until all of it has come."""
        _, store, rows, columns, row, column, transposed, conjugated = matrix
        stop = column + columns if store.operand.by_columns != transposed else row + rows
        if store.awaited < stop:
            self._await(store, stop)
        down, across = (1, store.pitch) if transposed else (store.pitch, 1)
        origin = row * down + column * across
        return View(store.buffer, origin, down, across, rows, columns, conjugated)

    def _await(self, store: Stored, stop: int) -> None:
        start = store.awaited
        while store.awaited < stop:
            while not store.entering:
                self._wait()
            store.awaited, event = store.entering.popleft()
            self._after.append(event)
        if self._pivoted and store.operand.by_columns:
            self._launch([self._interchanging(store, start, store.awaited, range(self._pivoted))])

    def _interchanging(self, store: Stored, start: int, stop: int, rows: range) -> Launch:
        """In these columns."""
        view = View(store.buffer, start, store.pitch, 1, store.operand.shape[0], stop - start)
        return self._leaves.interchange(view, rows, False, self._notes)

    def _launch(self, launches: Sequence[Launch], kernel: str = "", flops: int = 0) -> None:
        """Those that name a `kernel` do arithmetic, and count as one."""
        commands, queue, activity = self._commands, self._queue, MULTIPLY if kernel else PREPARE
        unchecked, after, self._after = commands.unchecked, self._after, []
        for launch in launches:
            event = launch(queue, after)
            unchecked.append((activity, event, time.perf_counter() if self._timed else 0.0, "", 0))
            after = []
        self._last = [event]
        if not kernel:
            return
        self._flops += (flops := flops * (4 if self._paired else 1))
        unchecked[-1] = *unchecked[-1][:3], kernel, flops
        queue.flush()
        self._bands.advance()
        ahead = _SECONDS_AHEAD * self._plan.flops_per_second
        while len(unchecked) > _COMMANDS_AHEAD or self._flops - commands.meter.flops > ahead:
            self._wait()

    def _wait(self) -> None:
        self._check()
        checked = self._commands.checked
        while self._commands.check_next():
            pass
        if self._bands.advance() or self._commands.checked > checked:
            self._idling.end()
        else:
            self._queue.flush()
            self._idling.rest()
