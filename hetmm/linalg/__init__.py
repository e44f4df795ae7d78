"""Factorizations and solves on every engine, with the interfaces of NumPy and SciPy.

Each function takes the arguments of its original, and gives its results and errors. It also takes
a `scheduler`, which is the default one unless it is given.
"""

from hetmm.linalg.as_numpy import cholesky, inv, slogdet, solve
from hetmm.linalg.as_scipy import cho_solve, lu_factor, lu_solve, solve_triangular

__all__ = [
    "cho_solve",
    "cholesky",
    "inv",
    "lu_factor",
    "lu_solve",
    "slogdet",
    "solve",
    "solve_triangular",
]
