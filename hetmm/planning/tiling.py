"""Chooses the shape of tile, and each engine's speed, for a given set of engines."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hetmm.planning import cost
from hetmm.planning.blocking import Blocking, fit_blas, fits
from hetmm.planning.machine import BLAS, Accelerator, Machine
from hetmm.planning.shapes import Problem, TileShape, largest_piece, pieces_under
from hetmm.profiles.kernels import SHEET_ROWS, STRIP, round_up
from hetmm.profiles.schema import HostProfile

_EDGES = tuple(4096 >> halvings for halvings in range(11))
_LONGEST_BLAS_CALL_SECONDS = 0.6  # Python sees Ctrl-C only between calls
_WORTH_SMALLER_TILES = 0.97  # they have costs that the model leaves out, such as shorter lines
SHORT_STEP = 896
_PARTS_PER_ENGINE = 16
_SHORTEST_PART = 256


@dataclass(frozen=True)
class Tiling:
    """A way to do a product, and what it is predicted to take."""

    shape: TileShape
    parts: int
    """The pieces into which k is split among the engines."""
    blockings: dict[str, Blocking]
    speeds: dict[str, float]
    """Each engine's pace, in multiply-adds a second."""
    seconds: float
    direct: bool = False
    """Whether a repeated call of plain matrices takes the direct path."""


def better(best: Tiling, rival: Tiling | None, margin: float) -> Tiling:
    return rival if rival is not None and rival.seconds < margin * best.seconds else best


def for_blas(problem: Problem, machine: Machine, leaf: tuple[int, int, int]) -> Tiling:
    """The largest tiles that keep each call brief and the scratch within its limit."""
    terms = _blas_terms(problem, machine)
    # BLAS copies both blocks for each call, so a wide tile in short steps is the best.
    depth = min(leaf[2], SHORT_STEP) if _accumulates(problem, machine) else leaf[2]
    edge = math.sqrt(max(terms / depth, min(1024**2, terms ** (2 / 3))))
    if problem.levels:  # the recursion keeps its own calls brief, and each tile repeats the sums
        edge = math.sqrt(leaf[0] * leaf[1])
    while True:
        shape = _shape(problem, leaf, max(1, int(edge)), elongation=problem.m * problem.n)
        if blocking := _fit_blas(problem, machine, shape, leaf):
            break
        edge /= 1.5
    seconds = cost.on_blas(machine.host, problem, blocking).seconds
    return Tiling(shape, 1, {BLAS: blocking}, {BLAS: _speed(problem, seconds)}, seconds)


def for_devices(
    problem: Problem,
    machine: Machine,
    leaf: tuple[int, int, int],
    devices: Sequence[Accelerator],
    with_blas: bool = False,
) -> Tiling | None:
    """The fastest tiling, or None if no tile fits."""
    engines = len(devices) + with_blas
    parts = _parts(problem, machine, engines)
    best, worse = None, 0
    for shape in _shapes(problem, leaf, devices, math.ceil(engines / parts)):
        tiling = _price(problem, machine, leaf, devices, with_blas, shape, parts)
        if tiling is None:
            continue
        if problem.fewest_launches and engines == 1:
            return tiling
        if problem.squared and engines == 1 and shape.rows < leaf[2]:
            cubes = _price(problem, machine, (*leaf[:2], shape.rows), devices, False, shape, parts)
            tiling = better(tiling, cubes, 1.0)
        if best is None or tiling.seconds < _WORTH_SMALLER_TILES * best.seconds:
            best, worse = tiling, 0
        elif (worse := worse + 1) == 2:
            break
    if best is None or not _cuts_are_free(problem, best):
        return best

    # What the last block brings overlaps with no upload, so lower tiles may be worth their calls.
    # Those that are wider too take no more calls, and have longer lines.
    may_lower = engines == 1 and best.shape.count == 1 and not problem.symmetric
    while may_lower and (shape := best.shape).rows >= 2 * SHEET_ROWS:
        for columns in sorted({shape.columns, _piece(leaf[1], 2 * shape.columns)}):
            lower = TileShape(1, _piece(leaf[0], shape.rows // 2), columns)
            rival = _price(problem, machine, leaf, devices, with_blas, lower, parts)
            best = better(best, rival, _WORTH_SMALLER_TILES)
        may_lower = best.shape != shape
    # The first blocks' upload overlaps with nothing, so shorter steps may be too.
    depth, shape = best.blockings[devices[0].name].depth, best.shape
    for cut in 2, 4:
        shallower = (*leaf[:2], -(-depth // cut))
        rival = _price(problem, machine, shallower, devices, with_blas, shape, parts)
        best = better(best, rival, _WORTH_SMALLER_TILES)
    return best


def _cuts_are_free(problem: Problem, tiling: Tiling) -> bool:
    """Memory decides them where panels stream, and a steady operand is cut alike in every call."""
    streams = any(blocking.group for blocking in tiling.blockings.values())
    return not (streams or problem.fewest_launches or problem.left.steady or problem.right.steady)


def _price(
    problem: Problem,
    machine: Machine,
    leaf: tuple[int, int, int],
    devices: Sequence[Accelerator],
    with_blas: bool,
    shape: TileShape,
    parts: int,
) -> Tiling | None:
    """Share the work by each engine's speed at an equal share, and time the result."""
    host, engines = machine.host, len(devices) + with_blas
    equal = cost.Share.of(problem, shape, 1 / engines, parts)
    blockings, speeds, inner = {}, {}, min(leaf[2], -(-problem.k // parts))
    for device in devices:
        priced = []
        for blocking in fits(problem, device, shape, equal.grid, inner):
            if not _too_coarse(problem, blocking, equal):
                direct = engines == 1 and cost.goes_direct(problem, device, blocking)
                priced.append(
                    (cost.on_device(host, problem, device, blocking, equal, direct), blocking)
                )
        if not priced:
            return None
        least, blockings[device.name] = min(priced, key=lambda x: _rank(host, x[0]))
        speeds[device.name] = shape.entries * equal.k / least.tile_seconds
    if with_blas:
        if (on_host := _fit_blas(problem, machine, shape, leaf)) is None:
            return None
        alone = cost.on_blas(host, problem, on_host).seconds
        blockings[BLAS], speeds[BLAS] = on_host, cost.BLAS_SHARE_OF_CORES * _speed(problem, alone)

    direct = engines == 1 and cost.goes_direct(problem, devices[0], blockings[devices[0].name])
    total, costs = sum(speeds.values()), []
    for device in devices:
        share = cost.Share.of(problem, shape, speeds[device.name] / total, parts)
        blocking, packed = blockings[device.name], 1.0
        sharers = [speeds[x.name] for x in devices if x.pinning == device.pinning]
        if device.pinning and len(sharers) > 1:
            joint = cost.Share.of(problem, shape, sum(sharers) / total, parts)
            packed = cost.packed_part(problem, blocking, share, joint)
        costs.append(cost.on_device(host, problem, device, blocking, share, direct, packed))
    if with_blas:
        costs.append(cost.beside_devices(host, problem, blockings[BLAS], speeds[BLAS] / total))
    return Tiling(shape, parts, blockings, speeds, cost.together(host, costs), direct)


def _rank(host: HostProfile, each: cost.Cost) -> float:
    """Where the host's copying is the limit, a quicker device still absorbs its jitter better."""
    return cost.together(host, [each]) + each.seconds


def _too_coarse(problem: Problem, blocking: Blocking, share: cost.Share) -> bool:
    """Whether a group of such large tiles would leave much of the memory unused."""
    tile_bytes = blocking.shape.entries * problem.real_bytes * problem.reals
    streams = blocking.group is not None and blocking.group != share.grid
    return streams and tile_bytes > blocking.memory_bytes / 12


def _shapes(
    problem: Problem, leaf: tuple[int, int, int], devices: Sequence[Accelerator], least_tiles: int
) -> Iterator[TileShape]:
    """Shapes to try, largest first. Each gives every engine a tile, if any shape can."""
    entries = (
        min(device.memory_bytes for device in devices) / 12 / (problem.real_bytes * problem.reals)
    )
    steady_edge = next((edge for edge in _EDGES if edge * edge <= entries), _EDGES[-1])
    last = None
    for edge in _EDGES:
        shape = _shape(problem, leaf, edge, elongation=4)
        if (problem.left.steady or problem.right.steady) and edge > _EDGES[-1]:
            rows, columns = (
                _piece(length, steady_edge if side.steady else min(edge, steady_edge))
                for side, length in ((problem.left, leaf[0]), (problem.right, leaf[1]))
            )
            shape = TileShape(shape.count, rows, columns)
        tiles = problem.count * problem.m * problem.n / shape.entries
        if shape != last and (tiles > least_tiles - 1 or edge == _EDGES[-1]):
            yield (last := shape)


def _shape(problem: Problem, leaf: tuple[int, int, int], edge: int, elongation: int) -> TileShape:
    """Tiles of about edge² entries: square, or longer if C is narrow, or several small matrices."""
    m, n, k = leaf
    rows = _piece(m, min(edge * edge // min(n, edge), elongation * edge))
    columns = _piece(n, min(edge * edge // min(m, edge), elongation * edge))
    count = 1
    if problem.stackable and not problem.levels and (rows, columns) == (problem.m, problem.n):
        m, n, k = (round_up(size, STRIP) for size in leaf)  # as a device pads them
        count = _piece(problem.count, max(1, edge * edge // max(m * n, m * k, n * k)))
    return TileShape(count, rows, columns)


def _piece(length: int, target: int) -> int:
    """A tile may pass its target a little, rather than leave a sliver for another."""
    return largest_piece(length, pieces_under(length, target + target // 16))


def _parts(problem: Problem, machine: Machine, engines: int) -> int:
    """Split k when it is long and C small: each engine then uploads only its own part."""
    if engines == 1 or problem.count > 1 or problem.k < 4 * max(problem.m, problem.n):
        return 1
    room = machine.blas_memory_bytes // (problem.m * problem.n * problem.itemsize)
    parts = min(_PARTS_PER_ENGINE * engines, problem.k // _SHORTEST_PART, room)
    return parts if parts >= 2 * engines else 1


def _blas_terms(problem: Problem, machine: Machine) -> float:
    """The multiply-adds in the longest call."""
    rate = cost.blas_rate(machine.host, problem, math.inf)
    return _LONGEST_BLAS_CALL_SECONDS * rate / problem.flops_per_term


def _fit_blas(
    problem: Problem, machine: Machine, shape: TileShape, leaf: tuple[int, int, int]
) -> Blocking | None:
    terms, accumulates = 1.25 * _blas_terms(problem, machine), _accumulates(problem, machine)
    depth = leaf[2] if problem.levels else min(leaf[2], max(256, int(terms / shape.entries)))
    blocking = fit_blas(problem, machine.blas_memory_bytes, shape, depth, accumulates)
    return blocking and replace(blocking, call_terms=terms)


def _accumulates(problem: Problem, machine: Machine) -> bool:
    plain = problem.count == 1 and not (problem.symmetric or problem.levels)
    return machine.blas_accumulates and problem.suits_blas and plain and problem.floating


def _speed(problem: Problem, seconds: float) -> float:
    return problem.flops / problem.flops_per_term / seconds
