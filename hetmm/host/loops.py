"""The crew's inner workings, for numba to compile. `board` is the address of the board.

They use no arrays and raise nothing, so their machine code needs nothing of numba's or Python's.
"""

from __future__ import annotations

from typing import Any

import numba

from hetmm.host import intrinsics as machine
from hetmm.host.board import (
    ACQUIRE,
    ASLEEP,
    COPY,
    FIRST_HELPER,
    FIRST_JOB,
    GREATEST,
    HEADER,
    LEAST,
    LINE_BYTES,
    LINES,
    LOCK,
    MASK,
    OPERATION,
    PIECE_BYTES,
    RELEASE,
    ROW_LENGTH,
    ROWS,
    SOURCE,
    SOURCE_LINE,
    SOURCE_PLANE,
    STOP,
    TARGET,
    TARGET_LINE,
    TARGET_PLANE,
    TOTAL_BYTES,
    TOUCH,
    UNCLAIMED,
    UNFINISHED,
    WORD,
    YIELD,
)  # fmt: skip

_PAGE_BYTES = 4096
_POLLS_BEFORE_SLEEP = 2000  # a millisecond or two: longer than the gaps between a block's chunks
_WAKE_AT_ONCE = 4  # each woken helper wakes as many again
_POLLS_BEFORE_GIVING_WAY = 400  # of a job's poster: longer than a running helper takes over a piece

# A helper that gives way and loses its core for a millisecond has a rival there. That is most often
# one of BLAS's threads, which spin for a tenth of a second after a product. For so long, the helper
# sleeps rather than gives way: a thread that wakes gets a core at once.
_LOST_CYCLES, _CROWDED_CYCLES = 2_000_000, 200_000_000
_CROWDED_POLLS_BEFORE_SLEEP = 50

_inner: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True)


def _entry(function: Any) -> Any:
    """A C function of int64 arguments, with no result."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, error_model="numpy")(function)


@_inner
def _cell(board: int, row: int, column: int) -> int:
    return board + 8 * (row * ROW_LENGTH + column)


@_inner
def _row(board: int, row: int) -> Any:
    return machine.int64_pointer(_cell(board, row, 0))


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
def _run_piece(board: int, row: int, piece: int) -> None:
    job = _row(board, row)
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
def _pieces(job: Any) -> int:
    return -(-job[TOTAL_BYTES] // job[PIECE_BYTES])


@_inner
def _take_piece(board: int, row: int) -> bool:
    """Do one piece of the row's job, if any is left. A claim keeps the job's fields valid."""
    unclaimed = _cell(board, row, UNCLAIMED)
    if machine.atomic_load(unclaimed) <= 0:
        return False
    left = machine.atomic_add(unclaimed, -1)
    if left <= 0:
        return False
    _run_piece(board, row, _pieces(_row(board, row)) - left)
    machine.atomic_add(_cell(board, row, UNFINISHED), -1)
    return True


@_inner
def _wanted(board: int) -> bool:
    for row in range(FIRST_JOB, FIRST_HELPER):
        if machine.atomic_load(_cell(board, row, UNCLAIMED)) > 0:
            return True
    return bool(machine.atomic_load(_cell(board, HEADER, STOP)))


@_inner
def _wake(board: int, count: int) -> None:
    for row in range(FIRST_HELPER, _row(board, HEADER)[ROWS]):
        asleep = _cell(board, row, ASLEEP)
        if count > 0 and machine.atomic_load(asleep) and machine.atomic_swap(asleep, 0):
            machine.call_with_lock(_row(board, HEADER)[RELEASE], _row(board, row)[LOCK])
            count -= 1


@_inner
def _sleep(board: int, row: int) -> None:
    asleep = _cell(board, row, ASLEEP)
    machine.atomic_swap(asleep, 1)
    # A job posted a moment ago woke nobody. Whoever clears the flag owns the wake-up.
    if not (_wanted(board) and machine.atomic_swap(asleep, 0)):
        machine.call_with_lock(_row(board, HEADER)[ACQUIRE], _row(board, row)[LOCK])
    if _wanted(board):
        _wake(board, _WAKE_AT_ONCE)


@_entry
def serve(board: int, helper_row: int) -> None:
    """A helper's life, until the header says stop."""
    idle_polls, crowded_until = _POLLS_BEFORE_SLEEP, 0
    while not machine.atomic_load(_cell(board, HEADER, STOP)):
        idle_polls += 1
        for row in range(FIRST_JOB, FIRST_HELPER):
            if _take_piece(board, row):
                idle_polls = 0
                break
        if not idle_polls:
            continue
        machine.pause()
        now = machine.cycles()
        crowded = now < crowded_until
        if idle_polls > (_CROWDED_POLLS_BEFORE_SLEEP if crowded else _POLLS_BEFORE_SLEEP):
            _sleep(board, helper_row)
            idle_polls = 0
        elif not crowded:
            machine.give_way(_row(board, HEADER)[YIELD])
            if machine.cycles() - now > _LOST_CYCLES:
                crowded_until = now + _CROWDED_CYCLES


@_entry
def post(board: int, row: int) -> None:
    """Offer the helpers the job that the row describes from OPERATION on."""
    job = _row(board, row)
    pieces = _pieces(job)
    job[UNFINISHED], job[LEAST], job[GREATEST] = pieces, WORD, 0
    machine.atomic_swap(_cell(board, row, UNCLAIMED), pieces)
    _wake(board, min(pieces - 1, _WAKE_AT_ONCE))


@_entry
def finish(board: int, row: int) -> None:
    """Work on a posted job until it is done. LEAST and GREATEST then hold the scan."""
    idle_polls = 0
    while machine.atomic_load(_cell(board, row, UNFINISHED)):
        if not _take_piece(board, row):
            machine.pause()
            if (idle_polls := idle_polls + 1) > _POLLS_BEFORE_GIVING_WAY:
                machine.give_way(_row(board, HEADER)[YIELD])


@_entry
def rouse(board: int) -> None:
    _wake(board, _row(board, HEADER)[ROWS])


@_entry
def dismiss(board: int) -> None:
    machine.atomic_swap(_cell(board, HEADER, STOP), 1)
    _wake(board, _row(board, HEADER)[ROWS])
