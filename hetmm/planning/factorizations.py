"""What a factorization or a solve amounts to, whatever its data."""

from __future__ import annotations

from typing import NamedTuple

from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.profiles.schema import rate_at

CHOLESKY, LU, SOLVE = "cholesky", "lu", "solve"
TRIANGLE, TWO_TRIANGLES = "solve_triangular", "solve with factors"

# First guesses, from an H100 beside 16 cores. For each operation: the part of a launch's time
# that a column costs a device, and the seconds that a byte of the matrix costs the original,
# which copies and transposes on one core.
_COSTS = {
    CHOLESKY: (0.025, 1e-9),
    LU: (0.1, 0.5e-9),
    SOLVE: (0.12, 1e-9),
    TRIANGLE: (0.015, 0.1e-9),
    TWO_TRIANGLES: (0.02, 0.2e-9),
}
_LAUNCHES_A_CALL = 30
_SHARE_OF_RATE = 0.5  # of a product's
_HALVED_ON_HOST = 4  # times as long as if it fitted


class Workload(NamedTuple):
    """So many `matrices` of m × n, each with so many right-hand `sides`."""

    operation: str
    dtype: str
    """Of the arithmetic."""
    m: int
    n: int
    sides: int = 0
    matrices: int = 1

    @property
    def flops_each(self) -> int:
        """The leading terms, in real operations."""
        operation, dtype, m, n, sides, _ = self
        least = min(m, n)
        factoring = {CHOLESKY: n**3 // 3, LU: m * n * least - least**3 // 3, SOLVE: 2 * n**3 // 3}
        solving = n * n * sides * (1 if operation == TRIANGLE else 2)
        return (factoring.get(operation, 0) + solving) * (4 if dtype.startswith("complex") else 1)

    @property
    def flops(self) -> int:
        return self.matrices * self.flops_each

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """m, n, k and the count of products with as many flops, whose left factor is the matrix."""
        flops_per_term = 8 if self.dtype.startswith("complex") else 2
        columns = self.flops_each // (flops_per_term * self.m * self.n)
        return self.m, max(columns, 1), self.n, self.matrices

    def __str__(self) -> str:
        sides = f", with {self.sides} on the right" if self.sides else ""
        return f"{self.operation} of {self.m} × {self.n}{sides}"


def seconds(operation: str, plan: Plan) -> float:
    """A first guess at its time on the engines of a plan for the product of its `sizes`."""
    problem, machine, (launches, byte_seconds) = plan.problem, plan.machine, _COSTS[operation]
    order, host = min(problem.m, problem.k), machine.host
    matrix_bytes = problem.m * problem.k * problem.itemsize
    if plan.engines == (BLAS,):
        rates = host.float32_blas if problem.real_bytes == 4 else host.float64_blas
        arithmetic = problem.flops / (_SHARE_OF_RATE * rate_at(rates, order))
        return arithmetic + problem.count * matrix_bytes * byte_seconds
    device = next(each for each in machine.accelerators if each.name in plan.engines)
    link, rate = device.profile.link, rate_at(device.kernels(problem)[0].rates, order / 2)
    crossing = min(link.upload_bytes_per_second, host.packing_bytes_per_second)
    work = max(problem.flops / (_SHARE_OF_RATE * rate), problem.least_bytes / crossing)
    fits = matrix_bytes <= min(device.memory_bytes * 3 // 4, device.profile.max_buffer_bytes)
    waiting = problem.count * (_LAUNCHES_A_CALL + launches * order) * link.launch_seconds
    return waiting + work * (1 if fits else _HALVED_ON_HOST)
