"""The two ways across: through rings of pinned memory, or by mapping memory that is shared.

Neither waits if it can help it. Arrays are 3-D: planes, lines, entries.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import discovery, pinned
from hetmm.engines.opencl.commands import STATUS, Commands, wait
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.sharing import Chunk, SharedStaging
from hetmm.engines.protocol import DOWNLOAD, PACK, UNPACK, UPLOAD, Work
from hetmm.host import pinning
from hetmm.host.copier import Channel
from hetmm.host.table import JOBS
from hetmm.planning import cost
from hetmm.planning.shapes import Tile
from hetmm.profiles.architectures import pinning_of
from hetmm.profiles.kernels import Extent
from hetmm.profiles.schema import Device

Shape = tuple[int, int, int]

_NO_JOB = -1  # a channel takes it to be done
_ANY_EXTENT = Extent(math.ulp(0.0), math.inf)


@dataclass(eq=False, slots=True)
class Upload:
    """One chunk of a block."""

    piece: np.ndarray
    dtype: np.dtype
    offset: int
    key: Hashable = None
    """Set if other engines may want it too. Within a job, equal keys mean equal bytes."""
    job: int | Chunk | None = None
    """The copy or scan that must end before it is sent; None until that has begun."""
    staged: np.ndarray | None = None
    rectangle: pinned.Rectangle | None = None
    scanned: bool = True
    began: float = 0.0
    """When this engine began to pack it, if it did."""

    @property
    def size_bytes(self) -> int:
        return self.piece.size * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class _Download:
    """One chunk of a tile."""

    tile: Tile | np.ndarray
    """Or the array that takes it as it is."""
    slot: Slot
    first_line: int
    shape: Shape
    dtype: np.dtype
    needs: int
    """The commands that must be checked first: a read can succeed after a kernel that failed."""
    rectangle: pinned.Rectangle | None
    array: Any = None
    command: Any = None


@lru_cache(256)
def chunks(shape: Shape, itemsize: int) -> tuple[tuple[int, Shape], ...]:
    """The first line and the shape of each chunk: whole planes, or lines of one plane."""
    planes, lines, entries = shape
    most = math.ceil(planes * lines / cost.chunk_count(math.prod(shape) * itemsize))
    if lines <= most:
        step = most // lines
        return tuple(
            (i * lines, (min(step, planes - i), lines, entries)) for i in range(0, planes, step)
        )
    step = math.ceil(lines / math.ceil(lines / most))
    return tuple(
        (i * lines + j, (1, min(step, lines - j), entries))
        for i in range(planes)
        for j in range(0, lines, step)
    )


class Transfers:
    """For a device with its own memory. Copies from pageable memory are several times slower."""

    def __init__(
        self, device: Device, commands: Commands, channels: tuple[Channel, Channel]
    ) -> None:
        context, self._commands = discovery.context(device), commands
        self._packing, self._unpacking = self.channels = channels
        self._pinning = pinning_of(device.platform, device.index)
        self._shared = self._packing.staging.setdefault(self._pinning, SharedStaging(context))
        self._shared_bytes = 0
        """Of the shared chunks that it has taken, and that have yet to reach the device."""
        self._up_ring = pinned.Ring(context, cost.UPLOAD_RING_BYTES)
        self._down_ring = pinned.Ring(context, cost.DOWNLOAD_RING_BYTES)
        self._packed_at = self._unpacked_at = 0.0

        # A chunk passes through one set of these in turn.
        self.unpacked: deque[Upload] = deque()
        self.packing: deque[Upload] = deque()
        self._sent: deque[tuple[cl.Event, int]] = deque()
        """Each with its bytes of the shared staging, or 0 if it is in the ring."""

        self.due: deque[_Download] = deque()
        self.arriving: deque[_Download] = deque()
        self.landing: deque[tuple[int, float]] = deque()
        """The job that copies each into C, and when that began."""

    @property
    def ring_bytes(self) -> int:
        """It changes whenever either ring takes new memory."""
        return len(self._up_ring.memory) + len(self._down_ring.memory)

    def staging(self, up_bytes: int, down_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        """Memory for a direct call, which may use it whenever nothing else is running."""
        return self._up_ring.at_least(up_bytes), self._down_ring.at_least(down_bytes)

    def expect(
        self, block: np.ndarray, dtype: np.dtype, first: bool = False, scanned: bool = True
    ) -> list[Upload]:
        """Queue a block for packing: last, or `first`, whatever was begun on others being lost.

        Packing finds its extent. A pinned block is not packed, and is read only if `scanned`.
        """
        if rectangle := pinned.rectangle(self._pinning, block, dtype):
            uploads = [Upload(block, dtype, 0, rectangle=rectangle, scanned=scanned)]
        else:
            uploads, line_bytes = [], block.shape[2] * dtype.itemsize
            for line, shape in chunks(block.shape, dtype.itemsize):
                i, j = divmod(line, block.shape[1])
                piece = block[i : i + shape[0], j : j + shape[1]]
                uploads.append(Upload(piece, dtype, line * line_bytes))
        if first:
            self.finish_shared()
            self._packing.settle(skip=True)
            while self.packing:
                self.unpacked.appendleft(upload := self.packing.pop())
                if isinstance(upload.job, Chunk):
                    self._shared_bytes -= upload.size_bytes
                elif not upload.rectangle:
                    self._up_ring.free_newest()
                upload.job, upload.staged, upload.began = None, None, 0.0
            self.unpacked.extendleft(reversed(uploads))
        else:
            self.unpacked += uploads
        return uploads

    def pack_next(self, work: Work | None = None) -> bool:
        """Have the helpers begin on the next chunk, if there is room for it."""
        upload = self.unpacked[0]
        if len(self.packing) >= JOBS:
            return False
        if upload.rectangle:
            upload.job = self._packing.start_scan(upload.piece) if upload.scanned else _NO_JOB
        elif not self._stage(work, upload):
            return False
        self.packing.append(self.unpacked.popleft())
        return True

    def finish_shared(self) -> None:
        """Before the packing is dropped: other engines may be counting on it."""
        for upload in self.packing:
            if isinstance(upload.job, Chunk) and upload.began:
                upload.job.extent()

    def is_ready(self, upload: Upload) -> bool:
        if isinstance(upload.job, Chunk):
            return upload.job.is_packed()
        return upload.job is not None and self._packing.is_done(upload.job)

    def send(self, upload: Upload, slot: Slot, await_event: Callable[[cl.Event], None]) -> Extent:
        """Start copying the oldest chunk that is packing, densely, into the slot."""
        commands, queue, job = self._commands, self._commands.up, self.packing.popleft().job
        assert job is not None
        after = None if upload.offset else commands.after((), slot)
        if rectangle := upload.rectangle:
            event = cl.enqueue_copy(
                queue, slot.buffer, rectangle.memory, wait_for=after, **rectangle.copying
            )
            commands.enqueued(UPLOAD, queue, event, (), slot)
            return self._extent(job) if upload.scanned else _ANY_EXTENT
        extent, packed_at = self._extent(job), time.perf_counter()
        event = cl.enqueue_copy(
            queue,
            slot.buffer,
            upload.staged,
            dst_offset=upload.offset,
            wait_for=after,
            is_blocking=False,
        )
        commands.enqueued(UPLOAD, queue, event, (), slot)
        if upload.began:
            commands.meter.spent(PACK, max(upload.began, self._packed_at), packed_at)
            self._packed_at = packed_at
        self._sent.append((event, upload.size_bytes if isinstance(job, Chunk) else 0))
        upload.staged = None  # the event holds it for as long as the device reads it
        return extent

    def fetch(self, work: Work, tile: Tile, slot: Slot, dtype: np.dtype) -> None:
        """Queue a finished tile for download."""
        sink, commands = work.products[tile.part].sink, self._commands
        needs, shape = commands.checked + len(commands.unchecked), tile.shape
        rectangle = None
        if pinning.allocations and not tile.symmetric and (window := sink.window(tile)) is not None:
            rectangle = pinned.rectangle(self._pinning, window, dtype)
        for line, part in [(0, shape)] if rectangle else chunks(shape, dtype.itemsize):
            self.due.append(_Download(tile, slot, line, part, dtype, needs, rectangle))
            slot.downloads += 1

    def fetch_into(self, block: np.ndarray, slot: Slot) -> None:
        """Queue a download of one plane, which is not known to be good until all is checked."""
        for line, shape in chunks(block.shape, block.itemsize):
            piece = block[:, line : line + shape[1]]
            self.due.append(_Download(piece, slot, line, shape, block.dtype, 0, None))
            slot.downloads += 1

    def collect(self, work: Work | None = None) -> bool:
        """Move downloads on, and commit one that has arrived. False if none could move."""
        moved, meter = False, self._commands.meter
        while self.landing and self._unpacking.is_done(self.landing[0][0]):
            start = max(self.landing.popleft()[1], self._unpacked_at)
            self._down_ring.free_oldest()
            self._unpacked_at, moved = time.perf_counter(), True
            meter.spent(UNPACK, start, self._unpacked_at)
        while self.due and self._start(work, self.due[0]):
            moved = True
        if not self.arriving or self.arriving[0].command[1].get_info(STATUS) > 0:
            return moved

        download = self.arriving[0]
        tile, first_line, shape = download.tile, download.first_line, download.shape
        self._commands.check_until(download.needs)
        self._commands.check(download.command)
        meter.bytes_from_device += shape[0] * shape[1] * shape[2] * download.dtype.itemsize
        start = time.perf_counter()
        if isinstance(tile, np.ndarray):
            self._unpacking.start_copy(tile, download.array)
        elif work:
            if not download.rectangle:
                sink, piece = work.products[tile.part].sink, tile.piece(first_line, shape)
                work.write(sink.write, piece, download.array, self._unpacking)
            work.committed(tile, first_line + shape[0] * shape[1])
        self.arriving.popleft()
        if not download.rectangle:
            self._written(download, start)
        return True

    def assist(self) -> bool:
        """Do a little of the helpers' copying, if there is any."""
        return bool(self.packing and self._packing.assist()) or bool(
            self.landing and self._unpacking.assist()
        )

    def await_writes(self) -> None:
        """Wait until nothing that was begun is writing to C."""
        self._unpacking.finish(self._unpacking.last)
        for download in tuple(self.arriving):
            if download.rectangle and download.command[1].get_info(STATUS) > 0:
                with contextlib.suppress(cl.Error):
                    download.command[1].wait()

    def end(self) -> None:
        """Finish the last copies into C, and let the arrays go."""
        self._unpacking.settle()
        if self.landing:
            self._commands.meter.spent(UNPACK, max(self.landing[0][1], self._unpacked_at))
        for each in self._sent, self.landing, self._up_ring.starts, self._down_ring.starts:
            each.clear()
        self._shared_bytes = 0

    def _extent(self, job: int | Chunk) -> Extent:
        return job.extent() if isinstance(job, Chunk) else self._packing.extent(job)

    def _stage(self, work: Work | None, upload: Upload) -> bool:
        """Find a chunk its place. It waits only for this engine's own uploads to make room."""
        while self._sent and self._sent[0][0].get_info(STATUS) <= 0:
            event, shared_bytes = self._sent.popleft()
            wait(event)
            self._shared_bytes -= shared_bytes
            if not shared_bytes:
                self._up_ring.free_oldest()
        if self._shared_bytes >= cost.UPLOAD_RING_BYTES:
            return False
        piece, dtype = upload.piece, upload.dtype
        key = upload.key
        found = key and work and self._shared.take(work.job, key, piece, dtype, work.lane.sharers)
        if found:
            (chunk, staged), began = found, time.perf_counter()
            packs = chunk.start_packing(self._packing, staged, piece)
            upload.job = chunk
            self._shared_bytes += staged.nbytes
        elif (staged := self._up_ring.take(piece.shape, dtype)) is not None:
            packs, began = True, time.perf_counter()
            upload.job = self._packing.start_packing(staged, piece)
        else:
            return False
        upload.staged = staged
        if packs:
            upload.began = began
            self._commands.meter.bytes_packed += staged.nbytes
        return True

    def _start(self, work: Work | None, download: _Download) -> bool:
        commands, slot = self._commands, download.slot
        if work and download.rectangle:  # it goes straight into C, so its kernels must be good
            while commands.checked < download.needs:
                if not commands.check_next():
                    return False
            work.write(self._read, download, download.rectangle.memory, download.rectangle.copying)
        elif (array := self._down_ring.take(download.shape, download.dtype)) is not None:
            offset = download.first_line * download.shape[2] * array.itemsize
            self._read(download, array, {"src_offset": offset, "is_blocking": False})
        else:
            return False
        slot.downloads -= 1
        return True

    def _read(self, download: _Download, array: np.ndarray, where: dict[str, Any]) -> None:
        commands, queue, slots = self._commands, self._commands.down, (download.slot,)
        after = commands.after(slots, None)
        event = cl.enqueue_copy(queue, array, download.slot.buffer, wait_for=after, **where)
        download.array = array
        download.command = commands.enqueued(DOWNLOAD, queue, event, slots, None)
        self.arriving.append(self.due.popleft())

    def _written(self, download: _Download, start: float) -> None:
        self.landing.append((self._unpacking.last, start))


class MappedTransfers(Transfers):
    """For a device that shares the host's memory: blocks are packed straight into its buffers."""

    def staging(self, up_bytes: int, down_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(up_bytes, np.uint8), np.empty(down_bytes, np.uint8)

    def expect(
        self, block: np.ndarray, dtype: np.dtype, first: bool = False, scanned: bool = True
    ) -> list[Upload]:
        """Nothing can be packed ahead, so the block stays `unpacked` until it is sent."""
        self.unpacked.append(upload := Upload(block, dtype, 0, job=_NO_JOB))
        return [upload]

    def pack_next(self, work: Work | None = None) -> bool:
        return False

    def send(self, upload: Upload, slot: Slot, await_event: Callable[[cl.Event], None]) -> Extent:
        commands, flags = self._commands, cl.map_flags.WRITE_INVALIDATE_REGION
        mapped, event = cl.enqueue_map_buffer(
            commands.up,
            slot.buffer,
            flags,
            offset=0,
            shape=upload.piece.shape,
            dtype=upload.dtype,
            wait_for=commands.after((), slot),
            is_blocking=False,
        )
        commands.up.flush()
        await_event(event)
        start = time.perf_counter()
        extent = self._packing.extent(self._packing.start_packing(mapped, upload.piece))
        commands.meter.spent(PACK, start)
        commands.meter.bytes_packed += mapped.nbytes
        commands.enqueued(UPLOAD, commands.up, _unmap(commands.up, mapped), (), slot)
        self.unpacked.remove(upload)
        return extent

    def _start(self, work: Work | None, download: _Download) -> bool:
        if self.arriving:
            return False
        commands, queue, slots = self._commands, self._commands.down, (download.slot,)
        download.rectangle = None
        download.array, event = cl.enqueue_map_buffer(
            queue,
            download.slot.buffer,
            cl.map_flags.READ,
            offset=download.first_line * download.shape[2] * download.dtype.itemsize,
            shape=download.shape,
            dtype=download.dtype,
            wait_for=commands.after(slots, None),
            is_blocking=False,
        )
        download.command = commands.enqueued(DOWNLOAD, queue, event, slots, None)
        self.arriving.append(self.due.popleft())
        return True

    def _written(self, download: _Download, start: float) -> None:
        commands, slot = self._commands, download.slot
        self._unpacking.settle()
        commands.meter.spent(UNPACK, start)
        commands.enqueued(DOWNLOAD, commands.down, _unmap(commands.down, download.array), (), slot)
        slot.downloads -= 1


def _unmap(queue: cl.CommandQueue, mapped: np.ndarray) -> cl.Event:
    mapping: Any = mapped.base
    return mapping.release(queue)
