"""Classes of size, whose brief products all take one tiling.

A search for the best tiling takes some milliseconds, and a GPU does many products in less. So only
the largest product of a class is searched for. Its tiles and steps are upper bounds, and so they
serve every smaller one, in the same buffers.
"""

from __future__ import annotations

from dataclasses import replace

from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Cuts, Plan
from hetmm.planning.shapes import Problem
from hetmm.planning.spans import Spans

_WIDEST_CLASS = 1024  # about the edge of a brief product's tiles
_WORTH_A_SEARCH_SECONDS = 0.05  # ten times what one takes


def rounded(length: int, base_bits: int = 2) -> int:
    """The greatest length of its class: a power of four, or a multiple of `_WIDEST_CLASS`."""
    if length <= _WIDEST_CLASS:
        bits = (length - 1).bit_length()
        return 1 << bits + -bits % base_bits
    return length + -length % _WIDEST_CLASS


def largest_of(problem: Problem) -> Problem:
    """A steady operand keeps its shape, since it must be cut alike in every product.

    A stack's classes end at each power of two, since its tiles are counted in whole matrices.
    """
    left, right, bits = problem.left.steady, problem.right.steady, 1 if problem.count > 1 else 2
    return replace(
        problem,
        m=problem.m if left else rounded(problem.m, bits),
        n=problem.n if right else rounded(problem.n, bits),
        k=problem.k if left or right else rounded(problem.k, bits),
        count=rounded(problem.count, 1),
    )


def serves_its_class(plan: Plan) -> bool:
    """Whether it is brief, whole on one device, and would be on that device if it were smaller."""
    machine, (blocking, *others) = plan.machine, plan.tiling.blockings.values()
    bound = machine.needs_device or not machine.use_cpu or machine.k0 is not None
    whole = len(plan.cuts) == 1 and not (others or blocking.group or blocking.levels)
    brief = plan.predicted_seconds < _WORTH_A_SEARCH_SECONDS
    return bound and whole and brief and plan.engines != (BLAS,)


def fitted(plan: Plan, problem: Problem, seconds: float = 0.0) -> Plan:
    """The plan of a class's largest product, for another of the class.

    Unless its time is given, that is taken to follow the bytes, as a brief product's does.
    """
    seconds = seconds or plan.predicted_seconds * problem.least_bytes / plan.problem.least_bytes
    whole = Cuts(Spans(problem.m), Spans(problem.n), Spans(problem.k))
    engines = {(problem.m, problem.n): plan.engines}
    return Plan(seconds, problem, plan.machine, (whole,), engines, plan.tiling)
