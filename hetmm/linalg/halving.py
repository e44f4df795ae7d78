"""The algorithms, each written once, by halves. They work in place, wherever the matrices lie."""

from __future__ import annotations

from hetmm.engines.matrices import Matrix
from hetmm.profiles.kernels import round_up

WIDEST = 2048
"""So many reflectors at once keep a device busy. More would only multiply more of V's zeros."""

_ROWS_OF_Q = 4096


def half(n: int) -> int:
    """About half of n > 1, rounded up so that the pieces fill the kernels' patches and squares."""
    return round_up((n + 1) // 2, min(128, 1 << (n - 1).bit_length() - 1))


def cholesky(a: Matrix) -> None:
    """The top rows of a Hermitian matrix become those of U, where UᴴU is the matrix.

    Only what lies on and above the diagonal counts.
    """
    if a.place.cholesky(a):
        return
    h = half(a.rows)
    beside, rest = a.part(0, h, h), a.part(h, h)
    cholesky(a.part(0, 0, h))
    a.place.subtract(rest, beside.part(0, 0, h, rest.rows).H, beside, upper=True)
    cholesky(rest)


def lu(a: Matrix) -> None:
    """a becomes L, below its unit diagonal, and U, where LU is `a` after the interchanges."""
    wide = a.columns > a.rows
    if not wide and a.place.lu(a):
        return
    h = a.rows if wide else half(a.columns)
    lu(a.part(0, 0, -1, h))
    solve_triangular(a.part(0, 0, h, h), beside := a.part(0, h, h), lower=True, unit=True)
    if not wide:
        a.place.subtract(rest := a.part(h, h), a.part(h, 0, -1, h), beside)
        lu(rest)


def solve_triangular(t: Matrix, b: Matrix, lower: bool, unit: bool = False) -> None:
    """b becomes t⁻¹·b. The diagonal of a `unit` triangle is taken to be ones."""
    if b.place.solve(t, b, lower, unit):
        return
    h = half(t.rows)
    top, bottom = (t.part(0, 0, h, h), b.part(0, 0, h)), (t.part(h, h), b.part(h, 0))
    first, last = (top, bottom) if lower else (bottom, top)
    solve_triangular(*first, lower, unit)
    b.place.subtract(last[1], t.part(h, 0, -1, h) if lower else t.part(0, h, h), first[1])
    solve_triangular(*last, lower, unit)


def qr(a: Matrix, r: Matrix, triangle: Matrix) -> None:
    """`a` becomes the reflectors V, and `r` and `triangle` get R and N. They begin as diagonal.

    Q·R is the matrix, where Q = I + V·N⁻¹·Vᴴ. V has zeros above its diagonal. Of more than
    WIDEST reflectors, only each half has its N, and Q is the product of the halves'.
    """
    place, wide = a.place, a.columns > a.rows
    if not wide and place.qr(a, r, triangle):
        return
    h = a.rows if wide else half(a.columns)
    v, first, beside = a.part(0, 0, -1, h), triangle.part(0, 0, h, h), r.part(0, h, h)
    qr(v, r.part(0, 0, h, h), first)
    reflect(v, first, a.part(0, h), beside, adjoint=True)
    place.assign(beside, a.part(0, h, h))
    if not wide:
        place.assign(a.part(0, h, h))
        qr(rest := a.part(h, h), r.part(h, h), triangle.part(h, h))
        if a.columns <= WIDEST:
            place.subtract(triangle.part(0, h, h), v.part(h, 0).H, rest)


def reflect(v: Matrix, triangle: Matrix, c: Matrix, w: Matrix, adjoint: bool = False) -> None:
    """c becomes Q·c, or Qᴴ·c. `w` is room for Vᴴ·c."""
    if v.columns > WIDEST:
        h = half(v.columns)
        first = v.part(0, 0, -1, h), triangle.part(0, 0, h, h), c, w.part(0, 0, h)
        last = v.part(h, h), triangle.part(h, h), c.part(h, 0), w.part(h, 0)
        for each in (first, last) if adjoint else (last, first):
            reflect(*each, adjoint)
        return
    c.place.assign(w)
    c.place.subtract(w, v.H, c)
    solve_triangular(triangle.H if adjoint else triangle, w, lower=adjoint)
    c.place.subtract(c, v, w)


def form_q(v: Matrix, triangle: Matrix, q: Matrix, w: Matrix) -> None:
    """As `reflect`, for the first columns of the identity. Its rows go back as they are done."""
    if v.columns > WIDEST:
        h = half(v.columns)
        first = v.part(0, 0, -1, h), triangle.part(0, 0, h, h)
        form_q(v.part(h, h), triangle.part(h, h), q.part(h, h), w.part(h, h))
        reflect(*first, q.part(0, h), w.part(0, h, h))
        form_q(*first, q.part(0, 0, -1, h), w.part(0, 0, h, h))
        return
    q.place.assign(w, v.part(0, 0, q.columns).H, -1)
    solve_triangular(triangle, w, lower=False)
    for top in range(0, q.rows, _ROWS_OF_Q):
        rows = min(_ROWS_OF_Q, q.rows - top)
        q.place.subtract(part := q.part(top, 0, rows), v.part(top, 0, rows), w)
        if not q.column:
            q.place.finish(part)


def cholesky_solve(u: Matrix, b: Matrix) -> None:
    """b becomes (UᴴU)⁻¹·b."""
    solve_triangular(u.H, b, lower=True)
    solve_triangular(u, b, lower=False)


def lu_solve(factors: Matrix, b: Matrix) -> None:
    """b becomes A⁻¹·b, from what `lu` left of A. Given that as `.T` or `.H`, A is taken so too."""
    if not factors.transposed:
        b.place.interchange(b)
    solve_triangular(factors, b, lower=True, unit=not factors.transposed)
    solve_triangular(factors, b, lower=False, unit=factors.transposed)
    if factors.transposed:
        b.place.interchange(b, backward=True)


def solve(a: Matrix, b: Matrix) -> None:
    """b becomes a⁻¹·b, and `a` its factors."""
    lu(a)
    lu_solve(a, b)
