"""From timings to rates."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hetmm.profiles.schema import Rate

_TOLERANCE = 8  # hosts of one name differ twofold, and a brief timing on a busy one as much again


def is_plainly_wrong(factor: float) -> bool:
    """Whether a rate that is so many times its profile's shows that the profile is of no use."""
    return not 1 / _TOLERANCE < factor < _TOLERANCE


def at_doubling_sizes(
    seconds_at: Callable[[int], float], sizes: Iterable[int], longest_seconds: float
) -> tuple[Rate, ...]:
    """The rates of cubes, until the next could take longer than `longest_seconds`."""
    measured = []
    for n in sizes:
        seconds = seconds_at(n)
        measured.append(Rate(n, rounded(2 * n**3 / seconds)))
        if 8 * seconds > longest_seconds:
            break
    return tuple(measured)


def scaled(rates: Iterable[Rate], factor: float) -> tuple[Rate, ...]:
    return tuple(Rate(rate.size, rate.flops_per_second * factor) for rate in rates)


def rounded(value: float) -> float:
    """To three digits, which is more than a timing holds."""
    return float(f"{value:.3g}")
