"""The published runs of `hetmm sweep`. A record's first row is the sweep's heading."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from experiments.records import Record, Row
from experiments.tuning.bench import Bench
from hetmm.tuning import sweep_views
from hetmm.tuning.output import show
from hetmm.tuning.sweep import SIZES, Sweep

_RECURSION_SIZE = 8192


def measure_recursion(bench: Bench, **options: Any) -> Iterator[Row]:
    return _sweep(bench, "recursion_point", [_RECURSION_SIZE], devices=bench.devices[:1], **options)


def measure_limited_recursion(bench: Bench) -> Iterator[Row]:
    """With room for two of the three matrices."""
    matrix_bytes = 4 * bench.size(_RECURSION_SIZE) ** 2
    return measure_recursion(bench, memory_limit=max(1 << 20, 2 * matrix_bytes))


def measure_k0(bench: Bench) -> Iterator[Row]:
    return _sweep(bench, "k0", SIZES["k0"], devices=bench.devices[:1])


def measure_k1(bench: Bench) -> Iterator[Row]:
    return _sweep(bench, "k1", SIZES["k1"], devices=bench.several_devices)


def _sweep(bench: Bench, threshold: str, sizes: Sequence[int], **options: Any) -> Iterator[Row]:
    sweep = Sweep(threshold, options, [(n, n, n) for n in map(bench.size, sizes)])
    heading, rows = sweep.heading(), []
    yield heading
    for row in sweep:
        rows.append(row)
        yield row
    show(*sweep_views.tabulate(heading, rows))


def draw(record: Record) -> Any:
    return sweep_views.draw(record.rows[0], record.rows[1:], record.host)
