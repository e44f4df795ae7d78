"""Matrices to factor, and the measures of docs/accuracy.md by which their factors are judged."""

import numpy as np
from support import launches

import hetmm
from hetmm.planning.factorizations import LU, Workload
from hetmm.runtime.factoring import Request, attempt
from hetmm.scheduler import session_of

TYPES = ("float32", "float64", "complex64", "complex128")

PLACES = {"on the device": None, "halved on the host": 400 << 10}
"""Each with a `memory_limit` that puts a matrix of some 300 rows there."""

USUAL = 16
"""What docs/accuracy.md gives for these measures in practice."""


def forced(device, memory_limit=None, **options):
    return hetmm.Scheduler([device], use_cpu=False, memory_limit=memory_limit, **options)


def ran_on_devices(scheduler):
    """Whether kernels did all of the last call."""
    return launches(scheduler) > 0 and {x.kind for x in scheduler.report.engines} == {"opencl"}


def routine(scheduler, function, a, *arguments, **options):
    """One of `hetmm.linalg.lapack`'s, in the type of `a`. None if it is left to the original."""
    workload = Workload(LU, a.dtype.name, *a.shape)
    request = Request(workload, lambda call: function(call, a, *arguments, **options))
    with attempt(session_of(scheduler), request) as found:
        return found


def gaussian(*shape, dtype="float64", seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def definite(n, dtype="float64", seed=0):
    a = gaussian(n, n, dtype=dtype, seed=seed)
    return a + a.conj().T + (4 * n**0.5 + 8) * np.eye(n, dtype=dtype)


def kernel_matrix(n, jitter, dtype="float64"):
    x = np.linspace(0, 10, n)
    return (np.exp(-((x[:, None] - x) ** 2) / 2) + jitter * np.eye(n)).astype(dtype)


def ill_conditioned(n, condition, dtype="float64", hermitian=False):
    u, v = (np.linalg.qr(_wide(gaussian(n, n, dtype=dtype, seed=i)))[0] for i in (1, 2))
    a = u * np.geomspace(1, 1 / condition, n) @ (u if hermitian else v).conj().T
    return ((a + a.conj().T) / 2 if hermitian else a).astype(dtype)


def error(a, left, right):
    """The greatest entry of |a − left·right| / (eps·|left||right|), over some of the rows."""
    rows, eps = np.unique(np.linspace(0, len(a) - 1, 8).astype(int)), np.finfo(right.dtype).eps
    longest = np.clongdouble if right.dtype.kind == "c" else np.longdouble
    a, left, right = a[rows].astype(longest), left[rows].astype(longest), right.astype(longest)
    bound = eps * (abs(left) @ abs(right)) + np.finfo(np.longdouble).tiny
    return float((abs(a - left @ right) / bound).max())


def cholesky_error(a, lower):
    return error(a, lower, lower.conj().T)


def lu_error(a, lu, pivots):
    order, k = np.arange(len(a)), len(pivots)
    for i, j in enumerate(pivots):
        order[i], order[j] = order[j], order[i]
    return error(a[order], np.tril(lu[:, :k], -1) + np.eye(len(a), k), np.triu(lu[:k]))


def solution_error(a, x, b):
    """‖b − a·x‖ / (eps·‖a‖‖x‖) in the ∞-norm, for the worst column."""
    eps, (a, x, b) = np.finfo(x.dtype).eps, map(_wide, (a, x, b))
    norms = abs(a).sum(axis=1).max() * abs(x).max(axis=0)
    return float((abs(b - a @ x).max(axis=0) / (eps * norms)).max())


def _wide(a):
    return a.astype(np.result_type(a, np.float64))
