"""Brings a routine's matrices to a device and back while it works, a *band* at a time.

A band is some rows or columns. It crosses densely, as it lies on the host, and a kernel moves it
into or out of the device's matrix, which lies by rows. Of a triangle, a band is the rectangle
from the diagonal on. Nothing here waits, except on a device that shares the host's memory.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.matrices import Operand, Part
from hetmm.engines.opencl.commands import Commands, wait
from hetmm.engines.opencl.kernels.leaves import Leaves, Notes, View
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.transfers import Transfers, Upload
from hetmm.engines.protocol import PREPARE
from hetmm.host import blocks
from hetmm.planning.residence import BANDS_AT_ONCE, band_lines, pitch_of
from hetmm.profiles.kernels import Extent, round_up

_LEAST_BANDS = 8  # of a triangle, so that little crosses besides it


class _Band(NamedTuple):
    view: View
    stop: int
    """Its last row or column, plus one."""
    lines: np.ndarray
    """Its place on the host."""
    dtype: np.dtype
    """In which it crosses."""
    form: tuple[bool, bool, Part]


@dataclass(eq=False, slots=True)
class Stored:
    """A matrix on the device."""

    operand: Operand
    buffer: cl.Buffer
    pitch: int
    awaited: int = 0
    """The rows or columns for which the arithmetic has been told to wait."""
    entering: deque[tuple[int, cl.Event]] = field(default_factory=deque)
    """The end of each later band that has been sent, and the command that brings it in."""
    unfinished: deque[_Band] = field(default_factory=deque)
    """The bands that are to go back."""


class Bands:
    """Lasts for one routine."""

    def __init__(
        self,
        commands: Commands,
        transfers: Transfers,
        leaves: Leaves,
        notes: Notes,
        staging: Sequence[Slot],
    ) -> None:
        self._commands, self._transfers = commands, transfers
        self._leaves, self._notes, self._band_bytes = leaves, notes, staging[0].size_bytes
        self._up, self._down = itertools.cycle(staging[:BANDS_AT_ONCE]), staging[BANDS_AT_ONCE:]
        self._slot = next(self._up)
        self._inbound: deque[tuple[Stored, _Band, deque[Upload]]] = deque()
        self._outbound: deque[tuple[_Band, list[cl.Event]]] = deque()
        self._matrices: list[Stored] = []
        self._scans: list[blocks.LowerScan] = []
        self.extent = Extent()
        """Of all that has been packed."""

    @property
    def busy(self) -> bool:
        transfers = self._transfers
        return bool(self._inbound or self._outbound or transfers.due or transfers.arriving)

    def add(self, operand: Operand, buffer: cl.Buffer) -> Stored:
        """Matrices go up in the order in which they are added."""
        self._matrices.append(matrix := Stored(operand, buffer, pitch_of(operand.shape[1])))
        if operand.source is not None:
            for band in self._bands(matrix, operand.source, operand.reads, operand.by_columns):
                uploads = self._transfers.expect(band.lines, band.dtype)
                self._inbound.append((matrix, band, deque(uploads)))
        if (target := operand.target) is not None:
            matrix.unfinished += self._bands(matrix, target, operand.writes, by_columns=False)
        if target is not None and operand.below is not None:
            for band in matrix.unfinished:
                start, channel = band.stop - band.view.rows, self._transfers.channels[1]
                box = slice(start, band.stop), slice(0, start)
                blocks.start_copy(channel, target, operand.below, *box)
        return matrix

    def finished(self, matrix: Stored, rows: int, after: list[cl.Event]) -> None:
        """So many of its rows will not change once those commands have run."""
        while matrix.unfinished and matrix.unfinished[0].stop <= rows:
            self._outbound.append((matrix.unfinished.popleft(), after))

    def advance(self) -> bool:
        """Move along whatever can move. False if nothing could."""
        transfers = self._transfers
        moved = bool(transfers.unpacked) and transfers.pack_next()
        if self._inbound and transfers.is_ready(self._inbound[0][2][0]):
            self._send()
            moved = True
        for slot in self._down if self._outbound else ():
            if self._outbound and not slot.downloads:
                self._fetch(slot, *self._outbound.popleft())
        if transfers.due or transfers.arriving or transfers.landing:
            moved |= transfers.collect()
        return moved

    def end(self) -> bool:
        """When it is no longer busy. False if what had only to be scanned is not finite."""
        finite = all([scan.is_finite() for scan in self._scans])  # noqa: C419 - each must end
        self._transfers.end()
        channel = self._transfers.channels[1]
        for matrix in self._matrices:  # the triangles that came down beside the diagonal are zeros
            target, below = matrix.operand.target, matrix.operand.below
            if target is not None and isinstance(below, np.ndarray):
                for band in self._bands(matrix, target, Part.UPPER, by_columns=False):
                    start = band.stop - band.view.rows
                    blocks.start_copy_below(channel, target, below, start, band.stop)
        channel.settle()
        return finite

    def _bands(
        self, matrix: Stored, array: np.ndarray, part: Part, by_columns: bool
    ) -> list[_Band]:
        """Single precision crosses as it is, even if the arithmetic is in double."""
        own, down, bands = self._leaves.dtype, matrix.pitch, []
        narrow = array.dtype.isnative and array.dtype.char + own.char in ("fd", "FD")
        if part is Part.DIAGONAL:
            part, down = Part.ALL, down + 1
        lines, entries = array.shape[::-1] if by_columns else array.shape
        line_bytes = entries * own.itemsize
        step = min(band_lines(lines, line_bytes), self._band_bytes // line_bytes)
        if part is not Part.ALL:
            step = min(step, round_up(-(-lines // _LEAST_BANDS), 32))
        for start in range(0, lines, step):
            stop, corner = min(start + step, lines), start * (part is not Part.ALL)
            piece = array[:, start:stop] if by_columns else array[start:stop, corner:]
            origin = start if by_columns else start * down + corner
            view = View(matrix.buffer, origin, down, 1, *piece.shape)
            form, dtype = (blocks.by_rows(piece), narrow, part), array.dtype if narrow else own
            bands.append(_Band(view, stop, blocks.lines_of(piece), dtype, form))
        return bands

    def _send(self) -> None:
        commands, slot, (matrix, band, uploads) = self._commands, self._slot, self._inbound[0]
        upload = uploads.popleft()
        self.extent = self.extent.joined(self._transfers.send(upload, slot, wait))
        commands.meter.bytes_to_device += upload.size_bytes
        if uploads:
            return
        launch = self._leaves.move(band.view, True, slot.buffer, band.form, self._notes)
        event = launch(commands.prepare, commands.after((), slot))
        commands.enqueued(PREPARE, commands.prepare, event, (), slot)
        matrix.entering.append((band.stop, event))
        self._inbound.popleft()
        self._slot = next(self._up)
        for operand in () if self._inbound else (each.operand for each in self._matrices):
            if operand.checks_below and operand.source is not None:
                self._scans.append(blocks.LowerScan(self._transfers.channels[0], operand.source))

    def _fetch(self, slot: Slot, band: _Band, after: list[cl.Event]) -> None:
        commands, queue = self._commands, self._commands.multiply[1]
        launch = self._leaves.move(band.view, False, slot.buffer, band.form, self._notes)
        commands.enqueued(PREPARE, queue, launch(queue, after + commands.after((), slot)), (), slot)
        self._transfers.fetch_into(band.lines, slot)
