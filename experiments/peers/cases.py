"""What is timed, and what each timing is compared with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from experiments.peers.products import IntegerShape
from hetmm.tuning.benchmark import Shape

BEST_PEER = "best peer"
BEST_GPU_PEER = "best GPU peer"
RESIDENT = "cuBLAS resident"
NUMPY = "NumPy"


@dataclass(frozen=True)
class Case:
    """One way to call hetmm on one shape."""

    name: str
    shape: Shape
    against: str | None = None
    """BEST_PEER, BEST_GPU_PEER, RESIDENT, NUMPY or another case's name."""
    out: bool = True
    pinned: bool = False
    keep: bool = False
    refused: bool = False
    """The inner dimension is so badly scaled that the device's guard refuses every block."""
    precision: str | None = None
    engines: int | None = None
    """The first device is named so many times, each of which makes an engine."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the scheduler, over those of the command line."""

    def is_compared_with(self, peer: str) -> bool:
        if peer == RESIDENT or self.against == NUMPY:
            return self.against == peer
        return self.against == BEST_PEER or (self.against == BEST_GPU_PEER and peer != NUMPY)


def all_cases(scale: float) -> list[Case]:
    """Every case, with its sizes multiplied by `scale`. Names keep the full sizes."""

    def size(full: int) -> int:
        return max(2, round(full * scale))

    def square(full: int, more: int = 0, dtype: str = "float32") -> Shape:
        n = size(full) + more
        return (IntegerShape if dtype.startswith("int") else Shape)(n, n, n, dtype)

    squares = (1024, 2048, 4096, 8192, 16384, 32768)
    tall = Shape(size(262144), size(4096), size(1024))
    gram = Shape(size(1024), size(1024), size(1048576), gram=True)
    thin = Shape(size(32768), size(64), size(32768))
    limit = max(2**20, round(2**31 * scale**2))
    no_device = {"devices": [], "use_cpu": True}
    together = {"k1": 0, "use_cpu": False}
    return [
        Case("forced-256", square(256), BEST_GPU_PEER, options={"use_cpu": False}),
        *(Case(f"square-{n}", square(n), BEST_PEER) for n in squares),
        Case("odd-16383", square(16384, -1), "square-16384"),
        Case("odd-16385", square(16384, +1), "square-16384"),
        *(Case(f"no-out-{n}", square(n), f"square-{n}", out=False) for n in (8192, 16384, 32768)),
        Case("tall", tall, BEST_PEER),
        Case("gram", gram, BEST_PEER),
        Case("high-32768", square(32768), BEST_PEER, precision="high"),
        *(Case(f"refused-{n}", square(n), f"square-{n}", refused=True) for n in (16384, 32768)),
        Case("pinned-8192", square(8192), RESIDENT, pinned=True),
        Case("pinned-16384", square(16384), RESIDENT, pinned=True),
        *(
            Case(f"pinned-float64-{n}", square(n, dtype="float64"), RESIDENT, pinned=True)
            for n in (2048, 4096, 8192)
        ),
        Case("no-keep", thin),
        Case("keep", thin, "no-keep", keep=True),
        *(Case(f"float64-{n}", square(n, dtype="float64"), BEST_PEER) for n in squares),
        *(Case(f"float16-{n}", square(n, dtype="float16"), BEST_PEER) for n in (8192, 16384)),
        Case("int8-16384", square(16384, dtype="int8"), BEST_GPU_PEER),
        Case("int32-8192", square(8192, dtype="int32"), "square-8192"),
        Case("int64-8192", square(8192, dtype="int64"), "float64-8192"),
        Case("int64-1024", square(1024, dtype="int64"), NUMPY, options=no_device),
        Case("limited-32768", square(32768), "square-32768", options={"memory_limit": limit}),
        *(Case(f"twice-{n}", square(n), f"square-{n}", engines=2) for n in (2048, 4096)),
        *(
            Case(f"shared-{n}", square(n), f"square-{n}", engines=2, options=together)
            for n in (2048, 4096)
        ),
        Case("four-16384", square(16384), "square-16384", engines=4, options=together),
    ]


def select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases that match a shell pattern, and those that they are compared with."""
    wanted: set[str | None] = set()
    for pattern in patterns:
        matches = [case for case in cases if fnmatch(case.name, pattern)]
        if not matches:
            names = ", ".join(case.name for case in cases)
            raise ValueError(f"no case matches {pattern!r}; there are {names}")
        wanted.update(name for case in matches for name in (case.name, case.against))
    return [case for case in cases if case.name in wanted]
