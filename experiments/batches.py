"""Many small products, host to host, warm, with answers checked.

A `Batch` on a forced device runs against one product at a time on that device. A stacked `matmul`
at default settings runs against NumPy and the PyTorch and CuPy round trips.

    python -m experiments.batches
    python -m experiments.batches --devices 0 --scale 0.01
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import hetmm
from experiments.command import Parser
from experiments.peers import libraries
from experiments.records import RESULTS, Record, Row, markdown
from experiments.stopwatch import Missing
from hetmm import units
from hetmm.tuning.benchmark import CheckedProduct, Shape, let_blas_rest
from hetmm.tuning.flags import device_indices
from hetmm.tuning.output import format_engines

# The count and the size.
_BATCHES = ((10, 64), (100, 64), (10, 512))
_STACKS = ((10_000, 64), (1000, 256), (64, 1024))
_CHECKED_PRODUCTS = 5
_BRIEF_REPEATS = 51  # a few would all fall within one of the host's slow moments


class Stack:
    """Gaussian operands, an output, and some of the products in float64."""

    def __init__(self, count: int, n: int) -> None:
        self.case, self._shape = f"{count} of {n}³", Shape(n, n, n)
        values = CheckedProduct.gaussian(Shape(2 * count * n, 1, n)).a
        self.a, self.b = values.reshape(2, count, n, n)
        self.out = np.empty_like(self.a)
        self._checked = np.linspace(0, count - 1, _CHECKED_PRODUCTS).astype(int)
        self._expected = self.a[self._checked].astype(np.float64) @ self.b[self._checked]
        let_blas_rest()

    def time(self, name: str, multiply: Callable[[], object], repeats: int) -> Row:
        runs, right = [], True
        for _ in range(1 + repeats):
            self.out[:, -1] = np.nan
            start = time.perf_counter()
            multiply()
            runs.append(time.perf_counter() - start)
            error = abs(self.out[self._checked] - self._expected).max() / abs(self._expected).max()
            right &= bool(error < self._shape.tolerance and np.isfinite(self.out[:, -1]).all())
        seconds, status = statistics.median(runs[1:]), "ok" if right else "wrong"
        print(f"{self.case:16}{name:16}{units.seconds(seconds):>10}  {status}", flush=True)
        return {"case": self.case, "series": name, "status": status, "seconds": seconds}


def _batched(stack: Stack, scheduler: hetmm.Scheduler) -> Iterator[Row]:
    """Queueing is on the clock."""
    products = list(zip(stack.a, stack.b, stack.out, strict=True))

    def one_at_a_time() -> None:
        for product in products:
            scheduler.matmul(*product)

    def batched() -> None:
        batch = hetmm.Batch(scheduler)
        for product in products:
            batch.add(*product)
        batch.execute()

    yield stack.time("one at a time", one_at_a_time, _BRIEF_REPEATS)
    yield stack.time("hetmm", batched, _BRIEF_REPEATS)


def _stacked(stack: Stack, scheduler: hetmm.Scheduler) -> Iterator[Row]:
    a, b, out = stack.a, stack.b, stack.out
    row = stack.time("hetmm", lambda: scheduler.matmul(a, b, out), 5)
    yield row | {"ran_on": format_engines(scheduler.report)}

    def with_torch(torch: Any) -> None:
        torch.from_numpy(out).copy_(torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda())

    peers: dict[str, tuple[Callable[[], AbstractContextManager], Callable[[Any], object]]] = {
        "CuPy": (libraries.cupy_session, lambda cp: (cp.asarray(a) @ cp.asarray(b)).get(out=out)),
        "PyTorch": (libraries.torch_session, with_torch),
        "NumPy": (nullcontext, lambda _: np.matmul(a, b, out)),
    }
    for name, (session, multiply) in peers.items():
        try:
            with session() as module:
                yield stack.time(name, partial(multiply, module), 5)
        except Missing as reason:
            yield {"case": stack.case, "series": name, "status": "missing", "note": str(reason)}


def measure(devices: list[int] | None, scale: float) -> Iterator[Row]:
    for compare, cases, use_cpu in ((_batched, _BATCHES, False), (_stacked, _STACKS, True)):
        with hetmm.Scheduler(devices, use_cpu=use_cpu) as scheduler:
            scheduler.warm()
            for count, n in cases:
                yield from compare(Stack(max(2, round(count * scale)), n), scheduler)


def tabulate(record: Record) -> str:
    lines = []
    for ours in record.where(series="hetmm"):
        others = [row for row in record.where(case=ours["case"]) if row["series"] != "hetmm"]
        best = min(others, key=lambda row: row["seconds"])
        times = (units.seconds(row["seconds"]) for row in (best, ours))
        ratio = f"{best['seconds'] / ours['seconds']:.1f}×"
        lines.append((ours["case"], best["series"], *times, ratio))
    return markdown(("Products", "Against", "Its time", "hetmm", "Ratio"), lines, text=2)


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.batches", __doc__)
    parser.add_argument("--devices", type=device_indices, metavar="0,1", help="default: all GPUs")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every count by this")
    parser.add_output("--json", RESULTS / "batches.json", "FILE", "the data")
    arguments = parser.parse_args(argv)
    command = parser.command(argv)
    record = Record.collect(arguments.json, command, measure(arguments.devices, arguments.scale))
    print(f"\n{tabulate(record)}")
    return 0 if record.all_right else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
