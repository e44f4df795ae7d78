"""A crew of threads that copies and scans blocks at the speed of the host's memory."""

from __future__ import annotations

import ctypes
import math
import queue
import struct
import sys
import threading
from typing import Any

import numpy as np

from hetmm.host import board, native
from hetmm.host.extent import Extent
from hetmm.host.hands import Hands
from hetmm.host.threads import Team

_PIECE_BYTES = 64 << 10
_HUGE_PAGE_BYTES = 2 << 20

# What is left of each pair of 32-bit words when signs, and the low half of a float64, are dropped.
_MAGNITUDE_MASKS = {4: 0x7FFFFFFF_7FFFFFFF, 8: 0x7FFFFFFF_00000000}

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Crew(Hands):
    """Shared by all of a scheduler's engines. What needs converting is left to NumPy."""

    def __init__(self, cores: int) -> None:
        self._converters = Team(min(cores, 8), "hetmm-convert")
        super().__init__(self._converters)
        # The threads that post uploads and downloads work on them too. Past 32 cores, memory is
        # the limit.
        helpers = range(board.FIRST_HELPER, board.FIRST_HELPER + min(max(cores - 2, 0), 30))
        self._board = np.zeros((helpers.stop, board.ROW_LENGTH), np.int64)
        header = self._board[board.HEADER]
        header[board.ROWS] = helpers.stop
        header[board.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        header[board.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        header[board.YIELD] = _yield_address()
        self._packing = _Rows(self._board, board.PACKING_ROWS)
        self._unpacking = _Rows(self._board, board.UNPACKING_ROWS)
        self._background = _Rows(self._board, board.BACKGROUND_ROWS)
        self._helpers = [self._start_helper(row) for row in helpers]

    def _start_helper(self, row: int) -> threading.Thread:
        self._board[row, board.LOCK] = lock = _allocate_lock()
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
        helper = threading.Thread(target=self._serve, args=(row,), name="hetmm-copy", daemon=True)
        helper.start()
        return helper

    def _serve(self, row: int) -> None:
        """A method, so that its thread keeps the board alive."""
        native.serve(self._board.ctypes.data, row)

    def pack(self, target: np.ndarray, source: np.ndarray) -> Extent:
        """Copy `source`, of any type and layout, into the dense floating-point `target`."""
        return self.start_packing(target, source).finish()

    def start_packing(self, target: np.ndarray, source: np.ndarray) -> Errand:
        """As `pack`, but returns while the helpers work, unless the source needs converting."""
        if _is_native(source, target.dtype):
            return Errand(self._packing, board.COPY, source, target)
        super().copy(target, source)
        return Errand(self._packing, board.SCAN, target, target)

    def scan(self, block: np.ndarray) -> Extent:
        """The extent of a floating-point block whose lines are contiguous."""
        return Errand(self._packing, board.SCAN, block, block).finish()

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        if _is_native(source, target.dtype) and _is_native(target, target.dtype):
            Errand(self._unpacking, board.COPY, source, target).finish()
        else:
            super().copy(target, source)

    def rouse(self) -> None:
        """Wake the helpers for work that is about to come."""
        native.rouse(self._board.ctypes.data)

    def fault_in(self, fresh: np.ndarray) -> None:
        """Have the system map a contiguous array's pages, using helpers that are idle."""
        start = fresh.ctypes.data
        skip = -start % _HUGE_PAGE_BYTES
        if fresh.nbytes > skip:
            shape = (_HUGE_PAGE_BYTES, fresh.nbytes - skip, 0, 0)
            fields = (board.TOUCH, 0, *shape, 0, 0, 0, start + skip, 0, 0)
            self._background.finish(self._background.post(fields))

    def close(self) -> None:
        """Call it once, when nothing else uses the crew."""
        native.dismiss(self._board.ctypes.data)
        self._converters.close()
        for row, helper in enumerate(self._helpers, board.FIRST_HELPER):
            helper.join()
            _free_lock(int(self._board[row, board.LOCK]))


class _Rows:
    """Rows of the board that are equally urgent. A job borrows one."""

    def __init__(self, table: np.ndarray, rows: range) -> None:
        self.board, self._address = table, table.ctypes.data
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for row in rows:
            self.free.put(row)

    def post(self, fields: tuple[int, ...]) -> int:
        row = self.free.get()
        self.board[row, board.OPERATION : board.OPERATION + len(fields)] = fields
        native.post(self._address, row)
        return row

    def finish(self, row: int) -> tuple[int, int]:
        try:
            native.finish(self._address, row)
            return self.board.item(row, board.LEAST), self.board.item(row, board.GREATEST)
        finally:
            self.free.put(row)


class Errand:
    """A copy or a scan that the helpers have begun. It must be finished, and only once."""

    def __init__(self, rows: _Rows, operation: int, source: np.ndarray, target: np.ndarray) -> None:
        lines, line_bytes = source.shape[1], source.shape[2] * source.itemsize
        if source.strides[1] == target.strides[1] == line_bytes:
            lines, line_bytes = 1, lines * line_bytes
        self._real_bytes = source.itemsize // 2 if source.dtype.kind == "c" else source.itemsize
        fields = (
            *(operation, _MAGNITUDE_MASKS[self._real_bytes], _PIECE_BYTES, source.nbytes),
            *(lines, line_bytes),
            *(source.ctypes.data, *source.strides[:2]),
            *(target.ctypes.data, *target.strides[:2]),
        )
        self._arrays = source, target  # the helpers hold only their addresses
        self._rows, self._row = rows, rows.post(fields)

    @property
    def done(self) -> bool:
        return not self._rows.board[self._row, board.UNFINISHED]

    def finish(self) -> Extent:
        """Join in until it is done. Returns the extent of the source."""
        return _extent(*self._rows.finish(self._row), self._real_bytes)


def _is_native(block: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the compiled loops can take the block as it is."""
    return (
        block.dtype == dtype
        and dtype.char in "fdFD"
        and dtype.isnative
        and block.strides[2] == block.itemsize
        and block.flags.aligned
    )


def _extent(least: int, greatest: int, real_bytes: int) -> Extent:
    """Decode a scan. Only the upper halves of float64s are seen, so any of them might be tiny."""
    if real_bytes == 4:
        smallest, largest = struct.unpack("ff", struct.pack("II", least + 1 & board.WORD, greatest))
    else:
        smallest, largest = math.ulp(0.0), *struct.unpack("d", struct.pack("Q", greatest << 32))
    return Extent(
        smallest if smallest > 0 else math.inf, largest if math.isfinite(largest) else math.inf
    )


def _yield_address() -> int:
    if sys.platform == "win32":
        return _address(ctypes.windll.kernel32.SwitchToThread)
    return _address(ctypes.CDLL(None).sched_yield)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
