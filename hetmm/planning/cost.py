"""The cost model: how long engines take over a product, cut a given way.

A device is a pipeline of three stages: upload, multiply, download. It runs at the pace of the
slowest stage, plus the time to fill and to drain. One thread enqueues all of a device's commands.
All devices pack through the host's one memory, and their threads take turns in one interpreter.
Those that can upload from the same pinned memory have a block packed once between them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hetmm.planning import winograd
from hetmm.planning.blocking import Blocking
from hetmm.planning.machine import Accelerator
from hetmm.planning.shapes import Problem, Side, TileShape
from hetmm.profiles.kernels import KERNELS, SHEET_ROWS, STRIP, round_up
from hetmm.profiles.schema import HostProfile, rate_at

BLAS_SHARE_OF_CORES = 0.75
"""What BLAS may use while devices run. The other cores pack."""

UPLOAD_RING_BYTES, DOWNLOAD_RING_BYTES = 128 << 20, 96 << 20  # pinning costs 0.4 s a GiB
SHARED_SEGMENTS = 3
"""What each engine adds to the staging that it shares with others, in upload rings."""

CHUNK_BYTES = 32 << 20
_LEAST_CHUNK_BYTES, _FINE_CHUNKS = 4 << 20, 4

_MOST_DIRECT_TILES = 16
_MOST_SHARED_DIRECT_BYTES = 2 << 20
_LONGEST_DIRECT_SECONDS = 0.05  # Ctrl-C is not seen while a direct call waits

_PLAIN_LOOP_FLOPS_PER_SECOND = 5e8  # NumPy's own loops, for types that BLAS lacks
_INTEGER_SHARE = 0.6  # of BLAS's rate, for small integers that are converted there and back
_BLAS_CALL_SECONDS = 1e-4
_REREAD_SHARE = 1 / 3  # an upload's part in a byte's three trips: read, written, and read again
_FLOPS_PER_BYTE = 20  # of a device's float32 rate to its memory's: 10 to 40 on most

# Fitted to about a hundred shapes and tilings on an H100 and an H200.
_DIRECT_CALL = 0.7  # of what a call costs in a pipeline
_DIRECT_COMMAND = 0.4  # likewise. One plan serves repeated shapes, at 0.25, and new ones, at 0.7
_IDLE_ENDS = 0.5  # of filling and draining, when no core has anything to copy
_IDLE_COMMANDS = 0.15, 0.4  # of the time of commands, likewise: in a pipeline, and direct
_GUARDED_COMMANDS, _GUARDED_PASSES = 2.5, 2.7  # with the device's guard, against without
_LINE_START_BYTES = 32  # what could have been copied in the time that a new line costs
_LINK_LINE_START_BYTES = 2048  # likewise, when the link reads pinned lines


@dataclass(frozen=True)
class Share:
    """An engine's part of a product: `stacks` grids of `down` × `across` tiles, `k` deep.

    The grids are items of the stack, or parts of k.
    """

    stacks: float
    down: float
    across: float
    k: float

    @classmethod
    def of(cls, problem: Problem, shape: TileShape, fraction: float, parts: int) -> Share:
        """A compact `fraction` of the work: of the stack, else of k if it is split, else of C."""
        stacks = math.ceil(problem.count / shape.count)
        down, across = math.ceil(problem.m / shape.rows), math.ceil(problem.n / shape.columns)
        if stacks * fraction >= 1:
            return cls(stacks * fraction, down, across, problem.k)
        if parts > 1:
            return cls(max(1.0, parts * fraction), down, across, problem.k / parts)
        tiles = max(1.0, stacks * down * across * fraction)
        rows = min(down, max(math.sqrt(tiles), tiles / across))
        return cls(1, rows, tiles / rows, problem.k)

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.down), math.ceil(self.across)


@dataclass(frozen=True)
class Cost:
    """One engine's part in a product."""

    seconds: float
    tile_seconds: float
    """The pace of its tiles."""
    host_bytes: float = 0.0
    """What the host copies for it, or could have copied in the time that it takes of the cores."""
    idle_seconds: float = 0.0
    """When the host copies nothing: at the start, at the finish, and between tiles."""
    python_seconds: float = 0.0
    """What its thread takes of the interpreter."""


def chunk_count(size_bytes: int) -> int:
    """A block or tile crosses in several chunks, so that its copy and its transfer overlap."""
    return max(
        1, -(-size_bytes // CHUNK_BYTES), min(_FINE_CHUNKS, size_bytes // _LEAST_CHUNK_BYTES)
    )


def goes_direct(problem: Problem, engine: Accelerator, blocking: Blocking) -> bool:
    """Whether the product, alone on this device, is plain, brief and staged whole."""
    m, n, k, count = problem.m, problem.n, problem.k, problem.count
    lone = count == 1 and (problem.suits_blas or problem.blended)
    narrow = problem.narrow_result or problem.left.narrow or problem.right.narrow
    grouped = problem.fewest_launches and count <= blocking.shape.count and not narrow
    plain = (lone or grouped) and problem.reals == 1
    kept = problem.left.kept or problem.right.kept
    special = kept or problem.pinning or blocking.levels or blocking.group
    if not plain or special or not problem.floating or KERNELS[blocking.kernel].witness:
        return False
    if m * n > _MOST_DIRECT_TILES * blocking.shape.entries:
        return False
    up_bytes, down_bytes = (count * x * problem.itemsize for x in ((m + n) * k, m * n))
    if engine.profile.shares_host_memory:  # staging is then a needless copy
        return up_bytes + down_bytes <= _MOST_SHARED_DIRECT_BYTES
    seconds = problem.flops / engine.kernels(problem)[-1].rates[-1].flops_per_second
    fits = up_bytes <= UPLOAD_RING_BYTES and down_bytes <= DOWNLOAD_RING_BYTES
    return fits and seconds < _LONGEST_DIRECT_SECONDS


def blas_rate(host: HostProfile, problem: Problem, size: float) -> float:
    if problem.real_dtype is None:
        return _PLAIN_LOOP_FLOPS_PER_SECOND
    if problem.floating:
        return rate_at(getattr(host, f"{problem.real_dtype}_blas"), size)
    widest = max(problem.bytes_of(problem.travels_as(x)) for x in (problem.left, problem.right))
    return _INTEGER_SHARE * rate_at(host.float64_blas if widest > 1 else host.float32_blas, size)


def on_blas(host: HostProfile, problem: Problem, blocking: Blocking) -> Cost:
    rows, columns = blocking.shape.rows, blocking.shape.columns
    tiles = max(1.0, problem.count * problem.m * problem.n / blocking.shape.entries)
    depth, levels = min(blocking.depth, problem.k), blocking.levels
    rate = blas_rate(host, problem, (rows * columns * depth) ** (1 / 3) / 2**levels)
    seconds = problem.flops * winograd.work_fraction(levels) / rate
    seconds += (tiles * 7**levels - 1) * _BLAS_CALL_SECONDS
    # The rates are those of cubes. A flatter product has more entries to move than its cube.
    m, n, k = problem.m, problem.n, problem.k
    extra = problem.count * (m * k + k * n + m * n - 3 * (m * n * k) ** (2 / 3))
    extra += (
        3 * tiles * problem.k / depth * winograd.host_summed_entries(rows, columns, depth, levels)
    )
    seconds += extra * problem.itemsize / (2 * host.packing_bytes_per_second)
    return Cost(seconds, seconds / tiles)


def beside_devices(
    host: HostProfile, problem: Problem, blocking: Blocking, fraction: float
) -> Cost:
    """The cost of a fraction of the work on BLAS. Its cores are lost to packing meanwhile."""
    alone = on_blas(host, problem, blocking)
    return Cost(
        alone.seconds * fraction / BLAS_SHARE_OF_CORES,
        alone.tile_seconds / BLAS_SHARE_OF_CORES,
        alone.seconds * fraction * host.packing_bytes_per_second,
    )


def on_device(
    host: HostProfile,
    problem: Problem,
    engine: Accelerator,
    blocking: Blocking,
    share: Share,
    direct: bool = False,
    packed: float = 1.0,
) -> Cost:
    """`packed` is the part of its uploads that the host copies for it, and not for another."""
    link, packing = engine.profile.link, host.packing_bytes_per_second
    call = link.call_seconds * (_DIRECT_CALL if direct else 1)
    command = link.launch_seconds * (_DIRECT_COMMAND if direct else 1)
    tiles = share.stacks * share.down * share.across
    if problem.symmetric:
        tiles = (tiles + share.stacks * min(share.down, share.across)) / 2
    launches = tiles * math.ceil(share.k / blocking.depth)
    blocks, up_bytes, first_bytes = _uploads(problem, blocking, share)
    result_bytes, row = problem.bytes_of(problem.result_dtype), KERNELS[blocking.kernel]
    down_bytes = tiles * blocking.shape.entries * result_bytes
    up_chunks = blocks * chunk_count(int(up_bytes / max(blocks, 1)))
    down_chunks = tiles * chunk_count(blocking.shape.entries * result_bytes)

    # Copying is slower over short lines, which a narrow tile cuts out of B and of C.
    line_bytes = blocking.shape.columns * result_bytes if blocking.shape.columns < problem.n else 0
    up, down = up_bytes / link.upload_bytes_per_second, down_bytes / link.download_bytes_per_second
    if problem.pinning == engine.pinning:  # the link copies those lines, and the host nothing
        slowness = 1 + (line_bytes and _LINK_LINE_START_BYTES / line_bytes)
        up, down, pack, unpack = up * slowness, down * slowness, 0.0, 0.0
        up_chunks, down_chunks, host_bytes = blocks, tiles, _REREAD_SHARE * (up_bytes + down_bytes)
    else:
        packing /= 1 + (line_bytes and _LINE_START_BYTES / line_bytes)
        pack, unpack = up_bytes / packing, down_bytes / packing
        copying = pack * (packed + _REREAD_SHARE * (1 - packed)) + unpack
        host_bytes = copying * host.packing_bytes_per_second
    feeding = (
        up_chunks + (blocks + launches) * (_GUARDED_COMMANDS if row.witness else 1)
    ) * command
    upload, download = max(pack, up, feeding), max(unpack, down)
    compute = tiles * share.k * _seconds_per_k(problem, engine, blocking, min(tiles, 2))
    passed_bytes = up_bytes * (_GUARDED_PASSES if row.witness else 1) + (
        down_bytes if blocking.levels else 0
    )
    compute += passed_bytes * _seconds_per_byte(problem, engine, blocking.levels)

    # The first chunk's packing, the last launch and the last tile overlap with nothing.
    first = upload * min(1.0, first_bytes / max(up_bytes, 1))
    last = compute / launches + download / tiles + min(unpack, down) / down_chunks
    ends = call + min(pack, up) / max(up_chunks, 1) + last
    later_tiles, starved = download * (1 - 1 / tiles), 0.0
    if blocking.group:
        # A group's tiles all finish in its last step. Those with no spare buffer hold up the next.
        group = math.prod(blocking.group)
        stalled = max(1 - blocking.spare_tiles / group, min(1.0, group / tiles))
        middle = max(upload, first + compute, later_tiles) + later_tiles * stalled
    else:
        pace = max(compute * (1 - 1 / launches), later_tiles, 1e-12)
        late = (min(share.down, share.across) - 1) / tiles  # these too await the last block
        middle = max(pace + max(first, _fill(upload, pace, share)), upload + pace * late)
        starved = (pace - later_tiles) * late
    python = feeding + down_chunks * command
    pace = max(upload, compute, download) / tiles
    idle = call + _IDLE_ENDS * (first + last) + _IDLE_COMMANDS[direct] * python + starved
    return Cost(ends + max(middle, python), pace, host_bytes, idle, call + python)


def packed_part(problem: Problem, blocking: Blocking, own: Share, joint: Share) -> float:
    """Of an engine's uploads, if it and others pack for their `joint` share as one engine would."""
    own_bytes, joint_bytes = (
        _uploads(problem, blocking, x)[1] / (x.stacks * x.down * x.across * x.k)
        for x in (own, joint)
    )
    return min(1.0, joint_bytes / own_bytes) if own_bytes else 1.0


def together(host: HostProfile, costs: Sequence[Cost]) -> float:
    """The time of engines that run at once."""
    copying = sum(cost.host_bytes for cost in costs) / host.packing_bytes_per_second
    seconds = max(max(cost.seconds, copying + cost.idle_seconds) for cost in costs)
    if len(costs) > 1:  # they cannot finish closer together than their tiles allow
        paces = [cost.tile_seconds for cost in costs]
        seconds = max(seconds, sum(cost.python_seconds for cost in costs))
        seconds += min(paces) + max(paces) / 2
    return seconds


def _fill(upload: float, pace: float, share: Share) -> float:
    """How long the later stages starve: a fraction x of a square's blocks feeds x² of its tiles."""
    edge = min(share.down, share.across)
    upload *= 2 * edge / (share.down + share.across) / share.stacks
    pace *= edge / max(share.down, share.across) / share.stacks
    worst = min(1.0, upload / (2 * pace))
    return upload * worst - pace * worst**2


def _uploads(problem: Problem, blocking: Blocking, share: Share) -> tuple[float, float, float]:
    """The number of blocks that go up, their bytes, and the bytes that the first launch needs."""
    shape, (down, across) = blocking.shape, blocking.group or share.grid

    def side(operand: Side, bands: float, rows: int, passes: float) -> tuple[float, float, float]:
        if operand.stacked or problem.count == 1:
            bands, rows = bands * share.stacks, rows * shape.count
        width = problem.bytes_of(problem.travels_as(operand, blocking.levels))
        size = bands * rows * share.k * width
        if operand.kept:  # what fits beside the tiles is there already
            passes *= max(0.0, 1 - blocking.memory_bytes / 2 / size)
        blocks = bands * math.ceil(share.k / blocking.depth)
        return blocks * passes, size * passes, size / blocks * min(passes, 1)

    left = side(problem.left, share.down, shape.rows, math.ceil(share.across / across))
    right = side(problem.right, share.across, shape.columns, math.ceil(share.down / down))
    if problem.symmetric:
        return max(left, right)
    whole = share.down * shape.rows >= problem.m and share.across * shape.columns >= problem.n
    cubes = shape.rows == shape.columns == blocking.depth
    if problem.squared and whole and cubes and not blocking.group:  # each block serves both sides
        return left
    return left[0] + right[0], left[1] + right[1], left[2] + right[2]


def _seconds_per_k(
    problem: Problem, engine: Accelerator, blocking: Blocking, at_once: float
) -> float:
    """The kernel's time for one tile, over the tile's depth, with so many tiles running at once."""
    kernel = next(each for each in engine.kernels(problem) if each.name == blocking.kernel)
    edge = STRIP if engine.profile.kind == "cpu" else SHEET_ROWS
    shape, levels = blocking.shape, blocking.levels
    rows, columns = (
        round_up(winograd.halved(x, levels) * problem.reals, edge)
        for x in (shape.rows, shape.columns)
    )
    entries, depth = (
        7**levels * shape.count * rows * columns,
        winograd.halved(blocking.depth, levels),
    )
    # A launch runs like the cube that has as many work-groups, or as much work if that is less.
    size = min(math.sqrt(entries * at_once), (entries * depth) ** (1 / 3))
    row = KERNELS[kernel.name]
    overhead = (1 + row.launch_terms / depth) / (
        1 + row.launch_terms / min(size, kernel.rates[-1].size)
    )
    if row.format.name == "digits":  # wide integers are taken to need two bytes
        widths = (problem.bytes_of(problem.travels_as(x)) for x in (problem.left, problem.right))
        overhead *= math.prod(min(width, 2) for width in widths)
    return 2 * entries / 2**levels * overhead / rate_at(kernel.rates, size)


def _seconds_per_byte(problem: Problem, engine: Accelerator, levels: int) -> float:
    """The device's passes over a block or a tile: each reads one form and writes the next."""
    portable = engine.kernels(Problem(1, 1, 1))[-1:] or engine.kernels(problem)
    bandwidth = portable[0].rates[-1].flops_per_second / _FLOPS_PER_BYTE
    passes = (
        sum((7 / 4) ** level * (1 + 7 / 4) for level in range(levels)) + 2.5 * (7 / 4) ** levels
    )
    return passes / bandwidth
