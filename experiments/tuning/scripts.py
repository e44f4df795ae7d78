"""Whole scripts in new processes, start-up included: one small product, and fifty larger ones.

The caches on disk, hetmm's and the driver's, are as the experiments before this one left them.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from experiments.command import ROOT, compile_as_installed
from experiments.records import Record, Row, markdown
from experiments.tuning.bench import Bench
from hetmm import units
from hetmm.tuning import plots
from hetmm.tuning.benchmark import Shape, let_blas_rest

_LIBRARIES = {"numpy": "NumPy", "hetmm": "hetmm"}
_SCRIPTS = ((2048, 1, 3), (4096, 50, 1))
"""The size, the products in a script, and the most times that it is run."""


def measure(bench: Bench) -> Iterator[Row]:
    environment = dict(os.environ)
    if bench.named_devices is not None:
        environment["HETMM_DEVICES"] = ",".join(map(str, bench.named_devices))
    compile_as_installed()
    let_blas_rest()
    for size, products, runs in _SCRIPTS:
        for _ in range(min(runs, bench.rounds)):
            for library in _LIBRARIES:
                yield _run(library, bench.size(size), products, environment)


def _run(library: str, n: int, products: int, environment: dict[str, str]) -> Row:
    command = [sys.executable, "-m", f"{__package__}.user_script", library, str(n), str(products)]
    start = time.perf_counter()
    output = subprocess.check_output(command, cwd=ROOT, env=environment)
    process_seconds = time.perf_counter() - start
    figures = json.loads(output)
    return {
        "script": f"{products} at n = {n}",
        "library": library,
        "status": "ok" if figures["error"] <= Shape(n, n, n).tolerance else "wrong",
        "process_seconds": process_seconds,
        "library_seconds": figures["import_seconds"] + sum(figures["product_seconds"]),
        **figures,
    }


def tabulate(record: Record) -> str:
    lines = []
    for script in record.distinct("script"):
        runs = [record.where(script=script, library=library) for library in _LIBRARIES]
        if not all(runs):
            continue
        for field, span in (
            ("process_seconds", "the whole process"),
            ("library_seconds", "the import and the products"),
        ):
            theirs, ours = (statistics.median(row[field] for row in rows) for rows in runs)
            times = units.seconds(theirs), units.seconds(ours)
            comparison = f"{ours - theirs:+.3f} s", f"{ours / theirs:.2f}"
            lines.append((script, span, runs[-1][-1]["ended_on"], *times, *comparison))
    headings = ("products", "timed", "hetmm ended on", *_LIBRARIES.values(), "difference", "ratio")
    return markdown(headings, lines, text=3)


def draw(record: Record) -> Any:
    script = record.distinct("script")[-1]
    figure, (panel,) = plots.figure(
        f"A new process that does {script}",
        f"Measured at default settings, from the library's import.\nHost: {record.host}. float32.",
        inches=(7, 4),
    )
    for row in record.where(script=script):
        elapsed = itertools.accumulate(row["product_seconds"], initial=row["import_seconds"])
        label = f"{_LIBRARIES[row['library']]}, ending on {row['ended_on']}"
        panel.plot(list(elapsed), ".-", label=label)
    panel.set(xlabel="products done", ylabel="seconds", ylim=(0, None))
    panel.legend()
    return figure
