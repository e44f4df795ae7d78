"""The copying threads' inner workings, for numba to compile. Arguments are addresses in the table.

They use no arrays and raise nothing, so their machine code needs nothing of numba's or Python's.
"""

from __future__ import annotations

from typing import Any

import numba

from hetmm.host import intrinsics as machine
from hetmm.host import table as at

_PAGE_BYTES, _PIECE_BYTES, _HUGE_PAGE_BYTES = 4096, 64 << 10, 2 << 20
_WORTH_WAKING_BYTES, _SMALL_JOB_BYTES = 128 << 10, 2 << 20
_TRANSPOSED_LINES = 32  # in a piece
_WAKE_AT_ONCE = 4  # each woken helper wakes as many again
_POLLS_BEFORE_GIVING_WAY = 400  # of a job's poster: longer than a running helper takes over a piece

# A helper that gives way and loses its core for a millisecond has a rival there. That is most often
# one of BLAS's threads, which spin for a tenth of a second after a product. For so long, the helper
# sleeps rather than gives way: a thread that wakes gets a core at once.
_LOST_CYCLES, _CROWDED_CYCLES = 2_000_000, 200_000_000
_CROWDED_POLLS_BEFORE_SLEEP = 50

_inner: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True)


def _entry(function: Any) -> Any:
    """A C function of int64 arguments, with an int64 result."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, error_model="numpy")(function)


@_inner
def _load(row: int, column: int) -> int:
    return machine.atomic_load(row + 8 * column)


@_inner
def _channel(table: int, index: int) -> int:
    return table + at.FIRST_CHANNEL * at.ROW_BYTES + index * at.CHANNEL_BYTES


@_inner
def _job(channel: int, number: int) -> int:
    return channel + (1 + number % at.JOBS) * at.ROW_BYTES


@_inner
def _transpose(row: int, line: int, stop: int) -> None:
    """Fill these of the target's lines, which are numbered through all its planes.

    A square that would pass an edge moves back. Whoever writes an entry last writes it right.
    """
    job = machine.int64_pointer(row)
    size, pitch, mirrors = job[at.TARGET_ITEM], job[at.TARGET_LINE], job[at.OPERATION] == at.MIRROR
    step = job[at.SOURCE_LINE] if mirrors else job[at.SOURCE_ENTRY]
    entries = job[at.LINE_BYTES] // size
    while line < stop:
        plane, wanted = divmod(line, job[at.LINES])
        first = min(wanted, job[at.LINES] - at.SQUARE)
        source = job[at.SOURCE] + plane * job[at.SOURCE_PLANE] + first * size
        target = job[at.TARGET] + plane * job[at.TARGET_PLANE] + first * pitch
        for each in range(0, first + at.SQUARE if mirrors else entries, at.SQUARE):
            entry = min(each, entries - at.SQUARE)
            machine.transpose(target + entry * size, pitch, source + entry * step, step, size)
        for each in range(at.SQUARE if mirrors else 0):  # last, to mend the squares on the diagonal
            read = source + (first + each) * step + each * size
            written = target + each * pitch + (first + each) * size
            length = (entries - first - each) * size
            machine.run_line(job[at.LOOP], at.COPY, read, written, length, 0)
        line += first + at.SQUARE - wanted


@_inner
def _blend(target: Any, source: Any, count: int, alpha: float, beta: float) -> None:
    """With beta = 0, the target is not read."""
    if beta:
        for i in range(count):
            target[i] = alpha * source[i] + beta * target[i]
    else:
        for i in range(count):
            target[i] = alpha * source[i]


@_inner
def _blend_line(row: int, source: int, target: int, size: int) -> None:
    alpha, beta = machine.float64_pointer(row)[at.ALPHA], machine.float64_pointer(row)[at.BETA]
    if _load(row, at.TARGET_ITEM) == 4:
        singles = machine.float32_pointer(target), machine.float32_pointer(source)
        _blend(singles[0], singles[1], size // 4, numba.float32(alpha), numba.float32(beta))
    else:
        doubles = machine.float64_pointer(target), machine.float64_pointer(source)
        _blend(doubles[0], doubles[1], size // 8, alpha, beta)


@_inner
def _run_piece(row: int, piece: int) -> None:
    job = machine.int64_pointer(row)
    start = piece * job[at.PIECE_BYTES]
    stop = min(start + job[at.PIECE_BYTES], job[at.TOTAL_BYTES])
    if job[at.OPERATION] == at.TOUCH:
        for offset in range(start, stop, _PAGE_BYTES):
            machine.touch(job[at.TARGET] + offset)
        return
    if job[at.OPERATION] in (at.TRANSPOSE, at.MIRROR):
        _transpose(row, start // job[at.LINE_BYTES], stop // job[at.LINE_BYTES])
        machine.finish_stores()
        return
    gathers, scatters = job[at.OPERATION] == at.GATHER, job[at.OPERATION] == at.SCATTER
    operation, least, greatest = at.COPY if gathers or scatters else job[at.OPERATION], at.WORD, 0
    halves = 2 * job[at.SOURCE_ITEM] // job[at.TARGET_ITEM]  # source bytes to two of the target's
    gap = job[at.SOURCE_LINE] - job[at.LINE_BYTES] * halves // 2 if job[at.LINES] > 1 else 0
    line, offset = divmod(start, job[at.LINE_BYTES])
    plane, line = divmod(line, job[at.LINES])
    while start < stop:
        size = min(job[at.LINE_BYTES] - offset, stop - start)
        read = _load(job[at.OFFSETS], plane) if gathers else plane * job[at.SOURCE_PLANE]
        written = _load(job[at.OFFSETS], plane) if scatters else plane * job[at.TARGET_PLANE]
        source = job[at.SOURCE] + read + line * job[at.SOURCE_LINE] + offset * halves // 2
        target = job[at.TARGET] + written + line * job[at.TARGET_LINE] + offset
        if job[at.OPERATION] == at.BLEND:
            _blend_line(row, source, target, size)
        else:
            found = machine.run_line(job[at.LOOP], operation, source, target, size, gap)
            least, greatest = min(least, found & at.WORD), max(greatest, found >> 32)
        line, offset = line + 1, 0
        if line == job[at.LINES]:
            plane, line = plane + 1, 0
        start += size
    machine.finish_stores()
    machine.atomic_min(row + 8 * at.LEAST, least)
    machine.atomic_max(row + 8 * at.GREATEST, greatest)


@_inner
def _pieces(row: int) -> int:
    return -(-_load(row, at.TOTAL_BYTES) // _load(row, at.PIECE_BYTES))


@_inner
def _take_piece(channel: int, skip: bool) -> bool:
    """Do or skip a piece of the oldest open job, if any. A claim keeps the job's fields valid."""
    number = _load(channel, at.OPEN)
    if number >= _load(channel, at.POSTED):
        return False
    row = _job(channel, number)
    left = machine.atomic_add(row + 8 * at.UNCLAIMED, -1)
    if left <= 1:
        machine.atomic_max(channel + 8 * at.OPEN, number + 1)
    if left > 0:
        if not skip:
            _run_piece(row, _pieces(row) - left)
        machine.atomic_add(row + 8 * at.UNFINISHED, -1)
    return True


@_inner
def _take_any(table: int, favourite: int) -> bool:
    """Packing comes first, since a device may be starving for it; then unpacking; then the rest."""
    engines = _load(table, at.ENGINES)
    for rank in range(2 * engines):
        index = rank // engines * engines + (rank + favourite) % engines
        if _take_piece(_channel(table, index), False):
            return True
    return _take_piece(_channel(table, 2 * engines), False)


@_inner
def _wanted(table: int) -> bool:
    for index in range(2 * _load(table, at.ENGINES) + 1):
        if _load(_channel(table, index), at.OPEN) < _load(_channel(table, index), at.POSTED):
            return True
    return bool(_load(table, at.STOP))


@_inner
def _wake(table: int, count: int) -> None:
    for helper in range(_load(table, at.HELPERS)):
        row = table + (at.FIRST_HELPER + helper) * at.ROW_BYTES
        if count > 0 and _load(row, at.ASLEEP) and machine.atomic_swap(row + 8 * at.ASLEEP, 0):
            machine.call_with_lock(_load(table, at.RELEASE), _load(row, at.LOCK))
            count -= 1


@_inner
def _sleep(table: int, helper: int) -> None:
    row = table + (at.FIRST_HELPER + helper) * at.ROW_BYTES
    machine.atomic_swap(row + 8 * at.ASLEEP, 1)
    # A job posted a moment ago woke nobody. Whoever clears the flag owns the wake-up.
    if not (_wanted(table) and machine.atomic_swap(row + 8 * at.ASLEEP, 0)):
        machine.call_with_lock(_load(table, at.ACQUIRE), _load(row, at.LOCK))
    if _wanted(table):
        _wake(table, _WAKE_AT_ONCE)


@_inner
def _is_done(channel: int, last: int) -> bool:
    first = max(_load(channel, at.DONE), _load(channel, at.POSTED) - at.JOBS)
    for number in range(first, last + 1):
        if _load(_job(channel, number), at.UNFINISHED):
            return False
    machine.atomic_max(channel + 8 * at.DONE, last + 1)
    return True


@_entry
def serve(table: int, helper: int) -> int:
    """A helper's life, until the header says stop."""
    idle_polls, crowded_until = _load(table, at.PATIENCE), 0
    while not _load(table, at.STOP):
        if _take_any(table, helper):
            idle_polls = 0
            continue
        machine.pause()
        idle_polls, now = idle_polls + 1, machine.cycles()
        crowded = now < crowded_until
        if idle_polls > (_CROWDED_POLLS_BEFORE_SLEEP if crowded else _load(table, at.PATIENCE)):
            _sleep(table, helper)
            idle_polls = 0
        elif not crowded:
            machine.give_way(_load(table, at.YIELD))
            if machine.cycles() - now > _LOST_CYCLES:
                crowded_until = now + _CROWDED_CYCLES
    return 0


@_entry
def post(
    table: int,
    channel: int,
    operation: int,
    source: int,
    target: int,
    loop: int,
    source_item: int,
    target_item: int,
) -> int:
    """Offer a job on two 3-D arrays of one shape. The job JOBS before it must be done.

    An array is given by the fields of NumPy's C structure: data, nd, dimensions and strides.
    """
    number = _load(channel, at.POSTED)
    row = _job(channel, number)
    job = machine.int64_pointer(row)
    shape = machine.int64_pointer(_load(target if operation == at.GATHER else source, 2))
    for column, array in ((at.SOURCE, source), (at.TARGET, target)):
        strides = machine.int64_pointer(_load(array, 3))
        job[column], job[column + 1], job[column + 2] = _load(array, 0), strides[0], strides[1]
    job[at.LINES], job[at.LINE_BYTES] = shape[1], shape[2] * target_item
    job[at.SOURCE_ENTRY] = _load(_load(source, 3), 2)
    transposes = operation in (at.TRANSPOSE, at.MIRROR)
    dense = job[at.SOURCE_LINE] == shape[2] * source_item and not transposes
    if dense and job[at.TARGET_LINE] == job[at.LINE_BYTES]:
        job[at.LINES], job[at.LINE_BYTES] = 1, shape[1] * shape[2] * target_item
    job[at.OPERATION], job[at.LOOP] = operation, loop
    job[at.SOURCE_ITEM], job[at.TARGET_ITEM] = source_item, target_item
    job[at.TOTAL_BYTES] = shape[0] * shape[1] * shape[2] * target_item
    piece_bytes = _PIECE_BYTES // (2 if job[at.TOTAL_BYTES] <= _SMALL_JOB_BYTES else 1)
    if transposes:
        piece_bytes = _TRANSPOSED_LINES * job[at.LINE_BYTES]
    job[at.PIECE_BYTES] = _HUGE_PAGE_BYTES if operation == at.TOUCH else piece_bytes
    job[at.UNFINISHED], job[at.LEAST], job[at.GREATEST] = _pieces(row), at.WORD, 0
    machine.atomic_swap(row + 8 * at.UNCLAIMED, _pieces(row))
    machine.atomic_swap(channel + 8 * at.POSTED, number + 1)
    if job[at.TOTAL_BYTES] >= _WORTH_WAKING_BYTES:
        _wake(table, _WAKE_AT_ONCE)
    return 0


@_entry
def convert(source: int, target: int, loop: int, source_item: int, target_item: int) -> int:
    """Convert one array into another here and now. They are given as to `post`."""
    shape, reads, writes = _load(source, 2), _load(source, 3), _load(target, 3)
    lines, length = _load(shape, 1), _load(shape, 2)
    gap = _load(reads, 1) - length * source_item
    if gap == 0 and _load(writes, 1) == length * target_item:
        lines, length = 1, lines * length
    for plane in range(_load(shape, 0)):
        for line in range(lines):
            read = _load(source, 0) + plane * _load(reads, 0) + line * _load(reads, 1)
            written = _load(target, 0) + plane * _load(writes, 0) + line * _load(writes, 1)
            machine.run_line(loop, at.CONVERT, read, written, length * target_item, gap)
    return 0


@_entry
def is_done(channel: int, last: int) -> int:
    """Whether the jobs up to number `last` are."""
    return _is_done(channel, last)


@_inner
def _finish(table: int, channel: int, last: int, skip: bool) -> None:
    idle_polls = 0
    while not _is_done(channel, last):
        if _load(channel, at.OPEN) > last or not _take_piece(channel, skip):
            machine.pause()
            if (idle_polls := idle_polls + 1) > _POLLS_BEFORE_GIVING_WAY:
                machine.give_way(_load(table, at.YIELD))


@_entry
def finish(table: int, channel: int, last: int, skip: int) -> int:
    """Work on the jobs up to number `last` until they are done, or `skip` what is left of them."""
    _finish(table, channel, last, bool(skip))
    return 0


@_entry
def finish_scans(table: int, channel: int, first: int, last: int) -> int:
    """Finish these jobs. Returns their GREATEST in the high half, and their LEAST in the low."""
    _finish(table, channel, last, False)
    least, greatest = at.WORD, 0
    for number in range(first, last + 1):
        least = min(least, _load(_job(channel, number), at.LEAST))
        greatest = max(greatest, _load(_job(channel, number), at.GREATEST))
    return greatest << 32 | least


@_entry
def assist(channel: int) -> int:
    """Do one piece of the channel's, if there is one."""
    return _take_piece(channel, False)


@_entry
def dismiss(table: int) -> int:
    machine.atomic_swap(table + 8 * at.STOP, 1)
    _wake(table, _load(table, at.HELPERS))
    return 0
