"""How a factorization's matrices stay on one device: its buffers and kernels, if it fits."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from hetmm.planning.machine import Accelerator
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import KERNELS, PORTABLE, round_up
from hetmm.profiles.schema import KernelProfile, rate_at

BANDS_AT_ONCE = 2
"""The buffers through which they pass in each direction, at the least."""

_EDGES = [16384 >> halvings for halvings in range(11)]  # in real numbers. No kernel goes deeper
_LONGEST_LAUNCH_SECONDS = 0.125  # bounds how long a display, or Ctrl-C, waits
_BANDS, _LEAST_BAND_LINES, _LEAST_BAND_BYTES = 32, 512, 4 << 20
_SLICES_BYTES = 64 << 20  # for the products of the slices of a deep update
_BAND_SHARE = 16  # of the memory that the matrices leave
_ROUNDING_SHARE = 256  # of the memory, for the pool to round small buffers up


@dataclass(frozen=True)
class Residence:
    device: str
    memory_bytes: int
    plain: str
    guarded: str
    """The kernels for small updates, and for those at least `least_guarded` in every dimension."""
    least_guarded: int
    edge: int
    """The most rows, columns or terms that one launch takes."""
    flops_per_second: float
    matrix_bytes: tuple[int, ...]
    bands: int
    band_bytes: int
    panel_bytes: int
    """Of each of two."""
    scratch_bytes: int

    @property
    def total_bytes(self) -> int:
        """But for a few for each row."""
        panels = 2 * self.panel_bytes + self.scratch_bytes
        return sum(self.matrix_bytes) + self.bands * self.band_bytes + panels

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((PORTABLE, self.plain, self.guarded)))


def pitch_of(columns: int) -> int:
    """Long rows are aligned, but never a power of two apart, which would crowd one memory bank."""
    return columns if columns < 256 else round_up(columns, 32) | 32


def band_lines(lines: int, line_bytes: int) -> int:
    """The rows or columns of a matrix that cross together, if there is room for so many."""
    wanted = max(lines // _BANDS, _LEAST_BAND_LINES, _LEAST_BAND_BYTES // line_bytes)
    return min(lines, round_up(wanted, 128))


@functools.lru_cache(256)
def deepest(kernel: str, real_bytes: int, rows: int, panel_bytes: int) -> int:
    """The greatest depth of a block of so many rows that fits a panel."""
    row = KERNELS[kernel]
    depths = range(0, panel_bytes, row.format.depth)
    fitting = bisect_right(depths, panel_bytes, key=lambda x: row.panel_bytes(real_bytes, rows, x))
    return depths[fitting - 1]


def residence(
    device: Accelerator, kind: Problem, shapes: Sequence[tuple[int, int]], streams: bool
) -> Residence | None:
    """For matrices of the type of `kind`. The first is factored, or is a triangle.

    A result that `streams` goes back while the rest of it is being made.
    """
    if not (kernels := device.kernels(kind)):
        return None
    size, reals, profile = kind.itemsize, kind.reals, device.profile
    matrices = tuple(rows * pitch_of(columns) * size for rows, columns in shapes)
    rows, columns = (max(sizes) for sizes in zip(*shapes, strict=True))
    pivoting_bytes = 20 * rows + 8192  # as much as kernels/leaves.py asks for
    room = device.memory_bytes - device.memory_bytes // _ROUNDING_SHARE
    room -= sum(matrices) + pivoting_bytes

    sides = [side for shape in shapes for side in (shape, shape[::-1])]
    band = max(band_lines(lines, entries * size) * entries * size for lines, entries in sides)
    band = min(band, room // _BAND_SHARE, profile.max_buffer_bytes)
    if band < max(rows, columns) * size or max(matrices) > profile.max_buffer_bytes:
        return None
    # A band cannot leave during a long launch, so those that are final before it need buffers.
    leaving = min(sum(matrices) // 2, room // _BAND_SHARE * 2) // band if streams else 0
    bands = BANDS_AT_ONCE + max(BANDS_AT_ONCE, leaving)
    room -= bands * band

    # The host sees nothing of what a device makes, so it cannot guard a kernel that needs that.
    plain = next(x for x in kernels if KERNELS[x.name].format.name == "strips")
    guarded = next((x for x in kernels if KERNELS[x.name].witness), plain)
    gains = [x for x in _EDGES if x >= 128 and _rate(guarded, x) > _rate(plain, x)]
    least = min(gains, default=_EDGES[0] + 1)
    depth = min(*shapes[0], round_up(min(shapes[0]) // 2 + 1, 128))  # of the longest update
    for edge in _EDGES:
        m, n, k = (min(x, edge // reals) for x in (rows, columns, depth))
        kernel = guarded if min(m, n, k) >= least else plain
        row, rate = KERNELS[kernel.name], _rate(kernel, edge)
        panel = max(row.panel_bytes(size // reals, max(m, n * reals), k * reals), columns * size)
        buffers = panel, max(row.scratch_bytes(m, n * reals), min(panel, _SLICES_BYTES))
        brief = edge <= 128 or 2 * m * n * k * reals**2 <= _LONGEST_LAUNCH_SECONDS * rate
        if brief and panel + sum(buffers) <= room and max(buffers) <= profile.max_buffer_bytes:
            first = device.name, device.memory_bytes, plain.name, kernel.name, least
            return Residence(*first, edge // reals, rate, matrices, bands, band, *buffers)
    return None


def _rate(kernel: KernelProfile, size: int) -> float:
    return rate_at(kernel.rates, size)
