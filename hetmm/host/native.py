"""The crew's inner workings, compiled by numba and run without the GIL.

Threads meet at a *board* of int64 rows. A thread posts a job in a row of its own and starts on
the job's pieces; helpers claim the others with one atomic step each. A helper that finds nothing
for a while sleeps on its own lock until the next job wakes it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from hetmm.host import intrinsics as machine

COPY, SCAN, TOUCH = range(3)

# Rows of the board: the header, the jobs, the helpers. A helper serves the first job that waits.
# Packing comes first, since a device may be starving for it; the others fill its gaps.
PACKING_ROWS, UNPACKING_ROWS, BACKGROUND_ROWS = range(1, 17), range(17, 25), range(25, 26)
FIRST_JOB, FIRST_HELPER = PACKING_ROWS.start, BACKGROUND_ROWS.stop
ROW_LENGTH = 32

# Columns of the header, of a helper's row and of a job's.
STOP, ACQUIRE, RELEASE, YIELD = range(4)
ASLEEP, LOCK = range(2)
UNCLAIMED = 0
UNFINISHED, LEAST, GREATEST = range(8, 11)
OPERATION, MASK, PIECE_BYTES, TOTAL_BYTES, LINES, LINE_BYTES = range(16, 22)
SOURCE, SOURCE_PLANE, SOURCE_LINE, TARGET, TARGET_PLANE, TARGET_LINE = range(22, 28)

WORD = 0xFFFFFFFF
_PAGE_BYTES = 4096
_POLLS_BEFORE_SLEEP = 2000  # a millisecond or two: longer than the gaps between a block's chunks
_WAKE_AT_ONCE = 4  # each woken helper wakes as many again

_inner: Any = numba.njit(nogil=True)


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Compile now, through numba's cache unless that is unwritable or corrupt."""

    def compile_now(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(signature, nogil=True, cache=True)(function)
        except Exception:  # a damaged cache file can raise anything as it is unpickled
            return numba.njit(signature, nogil=True)(function)

    return compile_now


@_inner
def _cell(board: Any, row: int, column: int) -> int:
    return int(np.int64(board.ctypes.data) + 8 * (row * ROW_LENGTH + column))


@_inner
def _run_bytes(source: int, target: int, size: int, mask: int, gap: int) -> tuple[int, int]:
    """Scan a contiguous run, and copy it unless `target` is 0."""
    head = min(size, -(target or source) % machine.VECTOR_BYTES)
    vectors = (size - head) // machine.VECTOR_BYTES
    if target:
        least, greatest = machine.stream_vectors(source + head, target + head, vectors, mask, gap)
    else:
        least, greatest = machine.scan_vectors(source + head, 0, vectors, mask, gap)
    for start, stop in ((0, head), (head + vectors * machine.VECTOR_BYTES, size)):
        for offset in range(start, stop, 4):
            word = machine.load_word(source + offset)
            if target:
                machine.store_word(target + offset, word)
            word &= (mask >> (offset % 8 * 8)) & WORD
            least, greatest = min(least, (word - 1) & WORD), max(greatest, word)
    return least, greatest


@_inner
def _run_piece(board: Any, row: int, piece: int) -> None:
    job = board[row]
    start = piece * job[PIECE_BYTES]
    stop = min(start + job[PIECE_BYTES], job[TOTAL_BYTES])
    if job[OPERATION] == TOUCH:
        for offset in range(start, stop, _PAGE_BYTES):
            machine.touch(job[TARGET] + offset)
        return
    least, greatest = WORD, 0
    gap = job[SOURCE_LINE] - job[LINE_BYTES] if job[LINES] > 1 else 0
    while start < stop:
        line, offset = divmod(start, job[LINE_BYTES])
        plane, line = divmod(line, job[LINES])
        size = min(job[LINE_BYTES] - offset, stop - start)
        source = job[SOURCE] + plane * job[SOURCE_PLANE] + line * job[SOURCE_LINE] + offset
        target = job[TARGET] + plane * job[TARGET_PLANE] + line * job[TARGET_LINE] + offset
        low, high = _run_bytes(
            source, target if job[OPERATION] == COPY else 0, size, job[MASK], gap
        )
        least, greatest = min(least, low), max(greatest, high)
        start += size
    machine.finish_stores()
    machine.atomic_min(_cell(board, row, LEAST), least)
    machine.atomic_max(_cell(board, row, GREATEST), greatest)


@_inner
def _take_piece(board: Any, row: int) -> bool:
    """Do one piece of the row's job, if any is left. A claim keeps the job's fields valid."""
    unclaimed = _cell(board, row, UNCLAIMED)
    if machine.atomic_load(unclaimed) <= 0:
        return False
    left = machine.atomic_add(unclaimed, -1)
    if left <= 0:
        return False
    pieces = -(-board[row, TOTAL_BYTES] // board[row, PIECE_BYTES])
    _run_piece(board, row, pieces - left)
    machine.atomic_add(_cell(board, row, UNFINISHED), -1)
    return True


@_inner
def _wanted(board: Any) -> bool:
    for row in range(FIRST_JOB, FIRST_HELPER):
        if machine.atomic_load(_cell(board, row, UNCLAIMED)) > 0:
            return True
    return bool(machine.atomic_load(_cell(board, 0, STOP)))


@_inner
def _wake(board: Any, count: int) -> None:
    for row in range(FIRST_HELPER, len(board)):
        asleep = _cell(board, row, ASLEEP)
        if count > 0 and machine.atomic_load(asleep) and machine.atomic_swap(asleep, 0):
            machine.call_with_lock(board[0, RELEASE], board[row, LOCK])
            count -= 1


@_inner
def _sleep(board: Any, row: int) -> None:
    asleep = _cell(board, row, ASLEEP)
    machine.atomic_swap(asleep, 1)
    # A job posted a moment ago woke nobody. Whoever clears the flag owns the wake-up.
    if not (_wanted(board) and machine.atomic_swap(asleep, 0)):
        machine.call_with_lock(board[0, ACQUIRE], board[row, LOCK])
    if _wanted(board):
        _wake(board, _WAKE_AT_ONCE)


@_compiled("void(int64[:, ::1], int64)")
def serve(board: Any, helper_row: int) -> None:
    """A helper's life, until the header says stop."""
    idle_polls = _POLLS_BEFORE_SLEEP
    while not machine.atomic_load(_cell(board, 0, STOP)):
        idle_polls += 1
        for row in range(FIRST_JOB, FIRST_HELPER):
            if _take_piece(board, row):
                idle_polls = 0
                break
        if idle_polls > _POLLS_BEFORE_SLEEP:
            _sleep(board, helper_row)
            idle_polls = 0
        elif idle_polls:
            machine.relax(board[0, YIELD])


@_compiled("void(int64[:, ::1], int64, UniTuple(int64, 12))")
def post(board: Any, row: int, fields: tuple[int, ...]) -> None:
    """Offer the helpers a job whose `fields` start at OPERATION."""
    for column, value in enumerate(fields):
        board[row, OPERATION + column] = value
    pieces = -(-board[row, TOTAL_BYTES] // board[row, PIECE_BYTES])
    board[row, UNFINISHED], board[row, LEAST], board[row, GREATEST] = pieces, WORD, 0
    machine.atomic_swap(_cell(board, row, UNCLAIMED), pieces)
    _wake(board, min(pieces - 1, _WAKE_AT_ONCE))


@_compiled("UniTuple(int64, 2)(int64[:, ::1], int64)")
def finish(board: Any, row: int) -> tuple[int, int]:
    """Work on a posted job until it is done. Returns the scan."""
    while machine.atomic_load(_cell(board, row, UNFINISHED)):
        if not _take_piece(board, row):
            machine.relax(board[0, YIELD])
    return board[row, LEAST], board[row, GREATEST]


@_compiled("void(int64[:, ::1])")
def rouse(board: Any) -> None:
    _wake(board, len(board))


@_compiled("void(int64[:, ::1])")
def dismiss(board: Any) -> None:
    machine.atomic_swap(_cell(board, 0, STOP), 1)
    rouse(board)
