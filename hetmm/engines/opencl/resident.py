"""A device as the place of a routine's matrices. They go up once, and are updated where they lie.

All the arithmetic is enqueued in order on one queue. Between launches, and whenever it must wait,
the thread moves bands along, so that they cross while the device works.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyopencl as cl

from hetmm.engines.matrices import Matrix, Outcome, Part, Routine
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
from hetmm.planning.residence import Residence
from hetmm.profiles.kernels import LEAVES

_TRIANGLE = 128  # the rows of a leaf of Cholesky, or of a triangular solve
_THIN = 64  # an update of so few columns would leave most of a multiply kernel's patch idle

# These bound how long the device stays busy with a call that was cancelled.
_COMMANDS_AHEAD, _SECONDS_AHEAD = 384, 0.25


def buffers_for(routine: Routine, plan: Residence) -> list[tuple[str, int, int]]:
    """The role, size and number of those that `Resident` takes, in its order."""
    sizes = [plan.left_bytes, plan.right_bytes, max(plan.scratch_bytes, 16)]
    sizes += [*Notes.sizes_bytes(routine.operands[0].shape[0]), *plan.matrix_bytes]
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
        self._flops, self._pivoted = commands.meter.flops, 0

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
                self._launch([self._leaves.identity(self._view(matrix))])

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
        values = np.empty((a.rows, a.columns), self._leaves.dtype)
        for part, rows in self._in_panels(a, values):
            self._launch([self._moving(part, inward=False)])
            self._drain()
            cl.enqueue_copy(self._queue, rows, self._left)
        return values

    def write(self, a: Matrix, values: np.ndarray) -> None:
        for part, rows in self._in_panels(a, np.ascontiguousarray(values, self._leaves.dtype)):
            self._drain()
            cl.enqueue_copy(self._queue, self._left, rows)
            self._launch([self._moving(part, inward=True)])

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, upper: bool = False) -> None:
        plan, m, n, k = self._plan, c.rows, c.columns, a.columns
        if n <= _THIN or m * n * k <= self._leaves.brief_terms:
            launch = self._leaves.subtract(self._view(c), self._view(a), self._view(b))
            self._launch([launch], LEAVES, k * m * (2 * n - m * upper))
            return
        edge, reals = plan.edge, 1 + self._paired
        for l in range(0, k, edge):
            for j in range(0, n, edge):
                depth, width = min(edge, k - l), min(edge, n - j)
                large = min(m, width, depth) >= plan.least_guarded
                kernel = self._kernels.guarded if large else self._kernels.plain
                right = self._panel(kernel, b.part(l, j, depth, width).T, of_b=True)
                for i in range(0, min(m, j + 1) if upper else m, edge):
                    height, crossed = min(edge, m - i), upper and i == j
                    left = self._panel(kernel, a.part(i, l, height, depth), of_b=False)
                    buffer, origin, pitch, *_ = self._view(c.part(i, j, height, width))
                    target = Target(buffer, True, crossed * reals, self._scratch)
                    target = target._replace(origin=origin * reals, pitch=pitch * reals)
                    flops = depth * height * (2 * width - height * crossed)
                    self._launch(kernel.multiply(left, right, target), kernel.name, flops)

    def _in_panels(self, a: Matrix, values: np.ndarray) -> Iterator[tuple[Matrix, np.ndarray]]:
        """As many rows at a time as the left panel's buffer holds. Between updates it is free."""
        step = self._left.size // values[0].nbytes
        for top in range(0, a.rows, step):
            yield a.part(top, 0, min(step, a.rows - top)), values[top : top + step]

    def _moving(self, a: Matrix, inward: bool) -> Launch:
        """The steps made these numbers, so inf or NaN among them says nothing of the operands."""
        notes = self._notes._replace(status=self._scratch)
        return self._leaves.move(self._view(a), inward, self._left, (True, False, Part.ALL), notes)

    def _drain(self) -> None:
        """Wait for all the arithmetic so far."""
        commands = self._commands
        arithmetic = commands.checked + len(commands.unchecked)
        while commands.checked < arithmetic:
            self._wait()

    def _panel(self, kernel: Kernel, block: Matrix, of_b: bool) -> Panel:
        """A left one is negated. upload.cl shows how a complex product is made of real ones."""
        buffer, origin, *_ = self._view(block)
        paired, reals = self._paired, 1 + self._paired
        if of_b:
            signs, row_reals = (0b100 if block.conjugated else 0b010) * paired, reals
        else:
            signs, row_reals = 0b01 if block.conjugated else 0b11, 1
        shape = block.rows * row_reals, block.columns * reals, not block.transposed, row_reals
        layout = Layout(1, *shape, 0, origin * reals, block.store.pitch * reals, paired, signs)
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
        if self._bands.advance():
            self._idling.end()
        else:
            self._queue.flush()
            self._idling.rest()
