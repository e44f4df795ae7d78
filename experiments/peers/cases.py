"""What is timed, and what each timing is compared with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from hetmm.tuning.benchmark import Shape

BEST_PEER = "best peer"
RESIDENT = "cuBLAS resident"


@dataclass(frozen=True)
class Case:
    """One way to call hetmm on one shape.

    `against` is BEST_PEER, RESIDENT or another case's name.
    """

    name: str
    shape: Shape
    against: str | None = None
    out: bool = True
    pinned: bool = False
    keep: bool = False
    precision: str | None = None
    memory_limit: int | None = None


def all_cases(scale: float) -> list[Case]:
    """Every case, with its sizes multiplied by `scale`. Names keep the full sizes."""

    def size(full: int) -> int:
        return max(2, round(full * scale))

    def square(full: int, more: int = 0, dtype: str = "float32") -> Shape:
        n = size(full) + more
        return Shape(n, n, n, dtype)

    squares = (2048, 4096, 8192, 16384, 32768)
    tall = Shape(size(262144), size(4096), size(1024))
    gram = Shape(size(1024), size(1024), size(1048576), gram=True)
    thin = Shape(size(32768), size(64), size(32768))
    limit = max(2**20, round(2**31 * scale**2))
    return [
        *(Case(f"square-{n}", square(n), BEST_PEER) for n in squares),
        Case("odd-16383", square(16384, -1), "square-16384"),
        Case("odd-16385", square(16384, +1), "square-16384"),
        *(Case(f"no-out-{n}", square(n), f"square-{n}", out=False) for n in (8192, 16384, 32768)),
        Case("tall", tall, BEST_PEER),
        Case("gram", gram, BEST_PEER),
        Case("high-32768", square(32768), BEST_PEER, precision="high"),
        Case("pinned-8192", square(8192), RESIDENT, pinned=True),
        Case("pinned-16384", square(16384), RESIDENT, pinned=True),
        Case("no-keep", thin),
        Case("keep", thin, "no-keep", keep=True),
        Case("float64-16384", square(16384, dtype="float64"), BEST_PEER),
        Case("limited-32768", square(32768), "square-32768", memory_limit=limit),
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
