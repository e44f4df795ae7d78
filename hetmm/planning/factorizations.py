"""What a factorization or a solve amounts to, whatever its data."""

from __future__ import annotations

from typing import NamedTuple

from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.profiles.schema import rate_at

CHOLESKY, LU, SOLVE = "cholesky", "lu", "solve"
TRIANGLE, TWO_TRIANGLES = "solve_triangular", "solve with factors"
QR, QR_FOR_R, LSTSQ = "qr", "qr without Q", "lstsq"
EIGH, EIGVALSH, SVD, SVDVALS = "eigh", "eigvalsh", "svd", "svdvals"


class _Costs(NamedTuple):
    """Of an operation on a matrix whose longer side is l, and whose shorter is k."""

    oblong: float
    cube: float
    sides: float
    """Its real flops are oblong·l·k² + cube·k³, and sides·l·k for each column on the right."""

    # The rest are first guesses, from an H200 beside 16 cores.
    launches: float
    """The part of a launch's time that each of k columns costs a device."""
    byte_seconds: float
    """What a byte of the matrix costs the original, which copies and transposes on one core."""
    lapack_share: float = 0.5
    """LAPACK's rate, as a share of that of a product of a third of the size."""
    reads: float = 0.0
    """A device reads reads·k³ entries of its own memory, in products by a vector."""


_COSTS = {
    CHOLESKY: _Costs(0, 1 / 3, 0, 0.02, 1e-9),
    LU: _Costs(1, -1 / 3, 0, 0.055, 0.5e-9),
    SOLVE: _Costs(0, 2 / 3, 2, 0.06, 1e-9),
    TRIANGLE: _Costs(0, 0, 1, 0.015, 0.1e-9),
    TWO_TRIANGLES: _Costs(0, 0, 2, 0.02, 0.2e-9),
    QR: _Costs(4, -4 / 3, 0, 0.13, 3e-9, 0.1),
    QR_FOR_R: _Costs(2, -2 / 3, 0, 0.1, 1.5e-9, 0.1),
    EIGH: _Costs(0, 10 / 3, 0, 0.5, 1e-9, 0.12, 1 / 3),
    EIGVALSH: _Costs(0, 4 / 3, 0, 0.45, 1e-9, 0.08, 1 / 3),
    SVD: _Costs(6, 14, 0, 1.2, 2e-9, 0.15, 4 / 3),
    SVDVALS: _Costs(2, 2 / 3, 0, 0.9, 1e-9, 0.06, 4 / 3),
    LSTSQ: _Costs(2, 2, 4, 1.2, 1e-9, 0.06, 4 / 3),
}
_LAUNCHES_A_CALL = 12
_DEVICE_SHARE = 0.5  # of a product's rate
_OWN_MEMORY = 40  # times as fast as data comes from the host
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
        k, costs = min(m, n), _COSTS[operation]
        flops = m * n * (costs.oblong * k + costs.sides * sides) + costs.cube * k**3
        return round(flops) * (4 if dtype.startswith("complex") else 1)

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
    problem, machine, costs = plan.problem, plan.machine, _COSTS[operation]
    order, host = min(problem.m, problem.k), machine.host
    matrix_bytes = problem.m * problem.k * problem.itemsize
    if plan.engines == (BLAS,):
        rates = host.float32_blas if problem.real_bytes == 4 else host.float64_blas
        arithmetic = problem.flops / (costs.lapack_share * rate_at(rates, order / 3))
        return arithmetic + problem.count * matrix_bytes * costs.byte_seconds
    device = next(each for each in machine.accelerators if each.name in plan.engines)
    link, rate = device.profile.link, rate_at(device.kernels(problem)[0].rates, order / 2)
    crossing = min(link.upload_bytes_per_second, host.packing_bytes_per_second)
    work = max(problem.flops / (_DEVICE_SHARE * rate), problem.least_bytes / crossing)
    work += costs.reads * order**3 * problem.itemsize / (_OWN_MEMORY * crossing)
    fits = matrix_bytes <= min(device.memory_bytes * 3 // 4, device.profile.max_buffer_bytes)
    waiting = launches(operation, problem) * link.launch_seconds
    return waiting + work * (1 if fits else _HALVED_ON_HOST)


def launches(operation: str, problem: Problem) -> float:
    """Its time on a device, besides the arithmetic and the copying, in a profile's launches."""
    columns = min(problem.m, problem.k)
    return problem.count * (_LAUNCHES_A_CALL + _COSTS[operation].launches * columns)
