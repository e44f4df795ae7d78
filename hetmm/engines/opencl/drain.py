"""The second half of an MM queue: checks commands, downloads finished tiles and commits them."""

from __future__ import annotations

import math
import queue
from collections import deque
from dataclasses import dataclass

import numpy as np

from hetmm.engines.meter import DOWNLOAD
from hetmm.engines.opencl import links, pinned
from hetmm.engines.opencl.events import Auditor, Command
from hetmm.engines.opencl.links import Link, Shape
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.protocol import Feed
from hetmm.host.crew import Crew
from hetmm.planning.shapes import Tile


@dataclass(eq=False, slots=True)
class Parcel:
    """All the commands since the last parcel, and the tile that they finish, if any."""

    commands: list[Command]
    tile: Tile | None = None
    slots: tuple[Slot, ...] = ()
    """The tile's buffers. The last holds the result."""


@dataclass(eq=False, slots=True)
class _Chunk:
    parcel: Parcel
    first_line: int = 0
    shape: Shape | None = None
    """None if there is nothing to stage: no tile, or one that goes straight to pinned memory."""
    rectangle: pinned.Rectangle | None = None
    download: tuple[np.ndarray, Command] | None = None
    last: bool = True


class Drain:
    """Parcels come in order through `inbox`, and go back through `outbox`. None ends each.

    A tile is committed only after every earlier command is seen to have succeeded, because a read
    can succeed after the kernel before it failed.
    """

    def __init__(self, feed: Feed, link: Link, crew: Crew) -> None:
        self.inbox: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self._feed, self._link, self._crew = feed, link, crew
        self._auditor = Auditor(feed.meter)
        self._waiting: deque[_Chunk] = deque()
        self._started: deque[_Chunk] = deque()
        self._open = True

    def run(self) -> None:
        try:
            while self._look_ahead():
                self._finish(self._started[0])
                self._started.popleft()
        except BaseException:
            self._feed.halt()
            raise
        finally:
            self.outbox.put(None)

    def _look_ahead(self) -> bool:
        """Start as many downloads as the link has room for. False when all is done."""
        while len(self._started) < self._link.downloads_at_once:
            if self._waiting:
                self._started.append(self._start(self._waiting.popleft()))
            elif not self._open or (self._started and self.inbox.empty()):
                break
            elif parcel := self.inbox.get():
                self._waiting.extend(self._chunks(parcel))
            else:
                self._open = False
        return bool(self._started)

    def _chunks(self, parcel: Parcel) -> list[_Chunk]:
        if parcel.tile is None:
            return [_Chunk(parcel)]
        dtype, window = self._feed.product.dtype, self._feed.window(parcel.tile)
        if window is not None and (rectangle := self._link.rectangle(window, dtype)):
            return [_Chunk(parcel, rectangle=rectangle)]
        pieces = links.chunks(parcel.tile.shape, dtype.itemsize)
        chunks = [_Chunk(parcel, first_line, shape, last=False) for first_line, shape in pieces]
        chunks[-1].last = True
        return chunks

    def _start(self, chunk: _Chunk) -> _Chunk:
        if chunk.shape:
            dtype = self._feed.product.dtype
            offset = chunk.first_line * chunk.shape[2] * dtype.itemsize
            array, event = self._link.download(chunk.parcel.slots[-1], offset, chunk.shape, dtype)
            chunk.download = array, Command(DOWNLOAD, event)
        return chunk

    def _finish(self, chunk: _Chunk) -> None:
        feed, parcel = self._feed, chunk.parcel
        feed.check()
        for command in parcel.commands if chunk.first_line == 0 else ():
            self._auditor.retire(command, self._link.naps)
        if parcel.tile and chunk.rectangle:
            with feed.filling(parcel.tile, self._crew):
                event = chunk.rectangle.download(self._link.down, parcel.slots[-1].buffer)
                self._arrived(Command(DOWNLOAD, event), parcel.tile.shape)
        elif parcel.tile and chunk.download:
            array, command = chunk.download
            self._arrived(command, array.shape)
            feed.commit(parcel.tile, chunk.first_line, array, self._crew)
            self._link.release(parcel.slots[-1], array)
        if chunk.last:
            self.outbox.put(parcel)

    def _arrived(self, download: Command, shape: tuple[int, ...]) -> None:
        self._auditor.retire(download, nap=False)
        self._feed.meter.bytes_from_device += math.prod(shape) * self._feed.product.dtype.itemsize
