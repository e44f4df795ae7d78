"""Copies, converts and scans blocks, which are 3-D: planes of lines of entries."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hetmm.host import table
from hetmm.host.scattered import Matrices, Scattered
from hetmm.host.threads import Thread, Workers, new_thread
from hetmm.profiles.kernels import Extent

_BAND_BYTES = 1 << 20
_POLLS_BEFORE_SLEEP = 10_000  # several milliseconds, since waking takes as long as a small product

# Types that are copied and scanned by another's loop.
_SAME_BITS = {"complex64": "float32", "complex128": "float64", "bfloat16": "float16"}
_FIELDS = object.__basicsize__  # an ndarray's own begin this far from its `id`

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Copier:
    """Works through NumPy, a band at a time so that temporaries stay small."""

    def __init__(self, workers: Workers | None = None) -> None:
        self._workers = workers

    def start_copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """A `Channel` may return from this before the copy is done."""
        self.apply(_convert, target, source)

    def start_mirroring(self, target: np.ndarray, source: np.ndarray) -> bool:
        """Copy the upper triangles of squares to both of the target's. False if it cannot."""
        return False

    def start_blending(self, target: np.ndarray, source: np.ndarray, alpha: Any, beta: Any) -> bool:
        """target = alpha·source + beta·target. False if it cannot."""
        return False

    def convert(self, target: np.ndarray, source: np.ndarray) -> None:
        """Copy with any cast, all on this thread, which may be any. The two must not overlap."""
        _convert(target, source)

    def apply(self, step: Callable[..., None], target: np.ndarray, source: np.ndarray) -> None:
        """Call `step(target, source)` on matching bands of the two."""
        axis = 0 if len(target) > target.shape[1] else 1
        count = max(1, min(target.shape[axis], math.ceil(target.nbytes / _BAND_BYTES)))
        if count == 1:
            step(target, source)
            return
        bands = zip(*(np.array_split(x, count, axis) for x in (target, source)), strict=True)
        if self._workers:
            self._workers.each(step, bands)
        else:
            for band in bands:
                step(*band)


class Helpers:
    """Threads that copy without the GIL, at the speed of the host's memory, for all the engines."""

    def __init__(self, cores: int, engines: int) -> None:
        from hetmm.host import native

        self.native, self.converters = native, Workers(min(cores, 8), "hetmm-convert")
        # An engine's own thread copies too. Past 32 cores, memory is the limit.
        count = min(cores - 1, table.FIRST_CHANNEL - table.FIRST_HELPER)
        rows = table.FIRST_CHANNEL + (2 * engines + 1) * (1 + table.JOBS)
        memory = np.zeros((rows + 1) * table.ROW_BYTES, np.uint8)
        aligned = memory[-memory.ctypes.data % table.ROW_BYTES :][: rows * table.ROW_BYTES]
        self.rows = aligned.view(np.int64).reshape(rows, -1)
        self.address = self.rows.ctypes.data
        header = self.rows[0]
        header[table.HELPERS], header[table.ENGINES] = count, engines
        header[table.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        header[table.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        header[table.YIELD], self._header = _yield_address(), header.data
        self.stay_awake(True)
        self.staging: dict[str, Any] = {}
        """What they pack into for several engines at once, by the engines' kind of pinning."""
        self._engines = engines
        self._threads = [self._start(helper) for helper in range(count)]

    def channels(self, engine: int) -> tuple[Channel, Channel]:
        """For one engine's packing, and for its unpacking."""
        return Channel(self, engine), Channel(self, self._engines + engine)

    def background(self) -> Channel:
        """For what may wait until the helpers are idle."""
        return Channel(self, 2 * self._engines)

    def stay_awake(self, in_call: bool) -> None:
        """One that polls for work keeps a core from BLAS, so between calls they all sleep."""
        self._header[table.PATIENCE] = _POLLS_BEFORE_SLEEP if in_call else 0

    def close(self) -> None:
        """Call it when every channel is settled, and again if it is interrupted."""
        self.native.dismiss(self.address)
        self.converters.close()
        for thread in self._threads:
            thread.join()
        while self._threads:
            self._threads.pop()
            _free_lock(int(self.rows[table.FIRST_HELPER + len(self._threads), table.LOCK]))

    def _start(self, helper: int) -> Thread:
        self.rows[table.FIRST_HELPER + helper, table.LOCK] = lock = _allocate_lock()
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
        thread = new_thread("hetmm-copy", self._serve, helper)
        thread.start()
        return thread

    def _serve(self, helper: int) -> None:
        """A method, so that its thread keeps the table alive."""
        self.native.serve(self.address, helper)


class Channel(Copier):
    """Numbered jobs, which the helpers take in order. One thread at a time posts them.

    It holds a job's arrays from before the helpers learn of them until they are known to be done,
    so no interrupt can leave a helper with memory that has been freed.
    """

    def __init__(self, helpers: Helpers, index: int) -> None:
        super().__init__(helpers.converters)
        first = table.FIRST_CHANNEL + index * (1 + table.JOBS)
        self.staging = helpers.staging
        self._native, self._table = helpers.native, helpers.address
        self._address = helpers.address + first * table.ROW_BYTES
        self._cells: Any = helpers.rows[first : first + 1 + table.JOBS].data
        self._held: list[tuple[np.ndarray, np.ndarray, object] | None] = [None] * table.JOBS

    @property
    def last(self) -> int:
        """The number of the latest job."""
        return self._cells[0, table.POSTED] - 1

    def start_copy(self, target: Matrices, source: np.ndarray) -> None:
        if isinstance(target, Scattered):
            self._post_scattered(table.SCATTER, target.first, source, target)
        elif loop := self._loop_for(target, source):
            self._post(table.COPY, target, source, loop)
        elif _is_transposition(target, source):
            self._post(table.TRANSPOSE, target, source, loop=0)
        else:
            self.apply(_convert, target, source)

    def start_mirroring(self, target: np.ndarray, source: np.ndarray) -> bool:
        loop = self._loop_for(target, source)
        if loop and _is_transposition(target, source.swapaxes(1, 2)):
            self._post(table.MIRROR, target, source, loop)
            return True
        return False

    def start_blending(self, target: np.ndarray, source: np.ndarray, alpha: Any, beta: Any) -> bool:
        floats = target.dtype == source.dtype and target.dtype.char in "fdFD"
        if not floats or alpha.imag or beta.imag or not self._loop_for(target, source):
            return False
        reals = target.real.dtype
        scalars = struct.unpack("qq", struct.pack("dd", alpha.real, beta.real))
        self._post(table.BLEND, target.view(reals), source.view(reals), 0, scalars)
        return True

    def convert(self, target: np.ndarray, source: np.ndarray) -> None:
        if target.itemsize != source.itemsize and (loop := self._loop_for(target, source)):
            self._native.convert(
                id(source) + _FIELDS, id(target) + _FIELDS, loop, source.itemsize, target.itemsize
            )
        else:
            _convert(target, source)

    def start_packing(self, target: np.ndarray, source: Matrices) -> int:
        """Copy `source`, of any type and layout, into the dense `target`, and scan the copy."""
        if isinstance(source, Scattered):
            return self._post_scattered(table.GATHER, target, source.first, source)
        if loop := self._loop_for(target, source):
            return self._post(table.COPY, target, source, loop)
        self.apply(_convert, target, source)
        return self.start_scan(target)

    def start_scan(self, block: np.ndarray) -> int:
        """Find the extent of an aligned block whose lines are contiguous."""
        loop = self._native.LOOPS[_loop_types(block.dtype, block.dtype)]
        return self._post(table.SCAN, block, block, loop)

    def start_mapping(self, fresh: np.ndarray) -> None:
        """Have the system map the pages of a new array."""
        line = fresh.reshape(1, 1, -1)
        self._post(table.TOUCH, line, line, loop=0)

    def is_done(self, job: int) -> bool:
        """Whether this job is, and all before it."""
        return bool(self._native.is_done(self._address, job))

    def assist(self) -> bool:
        """Do a few microseconds of the work, if any is left."""
        return bool(self._native.assist(self._address))

    def finish(self, job: int) -> None:
        """Join in until this job is done, and all before it. Any thread may call this."""
        self._native.finish(self._table, self._address, job, False)

    def extent(self, job: int, since: int | None = None) -> Extent:
        """Finish a scan, or all `since` one of the last JOBS, and say what was found.

        For integers, `smallest` is 1, and `largest` is the least 2**b - 1 for which every entry
        lies from `-largest - 1` to `largest`, rounded up to a float.

        Any thread may ask, once for each job, until the channel is settled.
        """
        first = job if since is None else since
        found = self._native.finish_scans(self._table, self._address, first, job)
        target, *_ = self._held[job % table.JOBS]  # type: ignore[misc]
        for each in range(first, job + 1):
            self._held[each % table.JOBS] = None
        return _extent(_name(target.dtype), least=found & table.WORD, greatest=found >> 32)

    def settle(self, skip: bool = False) -> None:
        """Finish every job, or `skip` what is left of them, and let their arrays go."""
        self._native.finish(self._table, self._address, self._cells[0, table.POSTED] - 1, skip)
        self._held = [None] * table.JOBS

    def _loop_for(self, target: np.ndarray, source: np.ndarray) -> int | None:
        """The address of the loop that can copy one to the other as they lie."""
        if (
            source.shape == target.shape
            and source.strides[2] == source.itemsize
            and target.strides[2] == target.itemsize
            and source.flags.aligned
            and target.flags.aligned
        ):
            return self._native.LOOPS.get(_loop_types(target.dtype, source.dtype))
        return None

    def _post_scattered(
        self, operation: int, target: np.ndarray, source: np.ndarray, matrices: Scattered
    ) -> int:
        loop = self._native.LOOPS[_loop_types(target.dtype, source.dtype)]
        offsets = (matrices.offsets.ctypes.data,)
        return self._post(operation, target, source, loop, offsets, matrices)

    def _post(
        self,
        operation: int,
        target: np.ndarray,
        source: np.ndarray,
        loop: int,
        extras: tuple[int, ...] = (),
        owner: object = None,
    ) -> int:
        """`extras` go in the job's columns from ALPHA on. `owner` is held with the arrays."""
        job = self._cells[0, table.POSTED]
        if self._cells[1 + job % table.JOBS, table.UNFINISHED]:
            self.finish(job - table.JOBS)
        for column, bits in enumerate(extras, table.ALPHA) if extras else ():
            self._cells[1 + job % table.JOBS, column] = bits
        self._held[job % table.JOBS] = target, source, owner
        self._native.post(
            self._table,
            self._address,
            operation,
            id(source) + _FIELDS,
            id(target) + _FIELDS,
            loop,
            source.itemsize,
            target.itemsize,
        )
        return job


def _is_transposition(target: np.ndarray, source: np.ndarray) -> bool:
    """Whether the target's lines are the source's columns, as when half of X.T @ X is mirrored."""
    size = target.itemsize
    alike = (source.shape, source.dtype) == (target.shape, target.dtype)
    movable = size in table.TRANSPOSED_BYTES and not target.dtype.hasobject
    fills = min(target.shape[1:]) >= table.SQUARE
    return alike and movable and fills and source.strides[1] == target.strides[2] == size


@functools.cache
def _name(dtype: np.dtype) -> str:
    """NumPy takes microseconds over `dtype.name`, which says nothing of byte order."""
    return dtype.name if dtype.isnative else dtype.str


@functools.cache
def _loop_types(target: np.dtype, source: np.dtype) -> tuple[str, str]:
    """The key in `table.LOOPS` of the loop for these, if there is one."""
    if _name(source) == _name(target) and target.isnative:
        name = _SAME_BITS.get(target.name, target.name)
        return name, name
    return _name(source), _name(target)


def _extent(name: str, least: int, greatest: int) -> Extent:
    """From what the loops of `lines` found in entries of this type."""
    if name in ("float32", "complex64"):
        smallest, largest = struct.unpack("ff", struct.pack("II", least + 1 & table.WORD, greatest))
    elif name in ("float64", "complex128"):  # only the upper halves are seen, so any might be tiny
        smallest, largest = math.ulp(0.0), *struct.unpack("d", struct.pack("Q", greatest << 32))
    elif name == "float16":
        smallest, largest = struct.unpack("ee", struct.pack("HH", least + 1 & 0xFFFF, greatest))
    elif name == "bfloat16":
        bits = struct.pack("II", (least + 1 & 0xFFFF) << 16, greatest << 16)
        smallest, largest = struct.unpack("ff", bits)
    else:
        return Extent(1.0, 1.0 if name == "bool" else float(2**greatest - 1))
    return Extent(
        smallest if smallest > 0 else math.inf, largest if largest < math.inf else math.inf
    )


def _convert(target: np.ndarray, source: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # a float16 result may overflow, as it may in any engine
        np.copyto(target, source, casting="unsafe")


def _yield_address() -> int:
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
