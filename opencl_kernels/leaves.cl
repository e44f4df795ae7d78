// The kernels that work on a matrix which stays on a device, in plain OpenCL C 1.2: bringing it in
// and out, copies, thin updates, and the leaves of Cholesky and of a triangular solve.

#include "views.cl"
#include "pivots.cl"
#include "reflectors.cl"
#include "secular.cl"

// Which entries of a matrix count, as `Part` in engines/matrices.py. The others are zero.
enum { ALL, UPPER, HERMITIAN, ABOVE };

// A band is a view that begins on the diagonal, unless ALL of it counts. On its way to or from the
// host it lies densely, by rows or by columns, in float32 if it is `narrow`. A group has a square.
#define BAND_ARGUMENTS                                                                    \
    VIEW_ARGUMENTS(band), __global entry *dense, uint rows_first, uint narrow, uint part, \
    __global uint *status

#define FIND_SQUARE(a)                                                                  \
    uint across = ceil_div(a.columns, SIDE);                                            \
    uint top = get_group_id(0) / across * SIDE, left = get_group_id(0) % across * SIDE

// An item's share of the dense square: (i, j) within it, and where that lies.
#define FIND_DENSE(s)                                                            \
    uint i = rows_first ? ROW(s) : COLUMN, j = rows_first ? COLUMN : ROW(s);     \
    bool inside = top + i < band.rows && left + j < band.columns;                \
    ulong at = rows_first ? (ulong)(top + i) * band.columns + left + j           \
                          : (ulong)(left + j) * band.rows + top + i

INLINE entry counted(entry x, uint part, uint i, uint j) {
    if (part == ALL || j > i || (j == i && part == UPPER)) return x;
    return j == i && part == HERMITIAN ? from_real(real_part(x)) : ZERO;
}

KERNEL enter(BAND_ARGUMENTS) {
    DECLARE_VIEW(band);
    FIND_SQUARE(band);
    __local Square square;
    EACH_SHARE(s) {
        FIND_DENSE(s);
        entry x = ZERO;
        if (inside) x = narrow ? widened(((__global narrow_entry *)dense)[at]) : dense[at];
        square.at[i][j] = x;
    }
    SYNC;
    bool finite = true;
    EACH_SHARE(s) {
        entry x = counted(square.at[ROW(s)][COLUMN], part, top + ROW(s), left + COLUMN);
        put(band, top + ROW(s), left + COLUMN, x);
        finite &= is_finite(x);
    }
    if (!finite) atomic_or(status + ENTERED_NONFINITE, 1);
}

KERNEL leave(BAND_ARGUMENTS) {
    DECLARE_VIEW(band);
    FIND_SQUARE(band);
    __local Square square;
    EACH_SHARE(s) square.at[ROW(s)][COLUMN] = get(band, top + ROW(s), left + COLUMN);
    SYNC;
    bool finite = true;
    EACH_SHARE(s) {
        FIND_DENSE(s);
        entry x = counted(square.at[i][j], part, top + i, left + j);
        if (inside && narrow) ((__global narrow_entry *)dense)[at] = narrowed(x);
        if (inside && !narrow) dense[at] = x;
        finite &= is_finite(narrow ? widened(narrowed(x)) : x);
    }
    if (!finite) atomic_or(status + LEFT_NONFINITE, 1);
}

// c = factor·a + shift·I, on the diagonals from `least` to `most`. An empty `a` is zeros.
KERNEL assign(VIEW_ARGUMENTS(c), VIEW_ARGUMENTS(a), real factor, real shift, int least, int most) {
    DECLARE_VIEW(c); DECLARE_VIEW(a);
    FIND_SQUARE(c);
    __local Square square;
    int corner = (int)left - (int)top;
    if (corner + SIDE <= least || corner - SIDE >= most) a.rows = 0;  // it may be being written
    entry own[SHARE];
    fetch(own, a, top, left);
    publish(own, a, &square);
    SYNC_GLOBAL;
    EACH_SHARE(s) {
        int diagonal = corner + (int)COLUMN - (int)ROW(s);
        entry x = square.at[ROW(s)][COLUMN] * factor + from_real(diagonal ? 0 : shift);
        if (least <= diagonal && diagonal <= most) put(c, top + ROW(s), left + COLUMN, x);
    }
}

// Adds to c so many dense matrices of its shape.
KERNEL gather(VIEW_ARGUMENTS(c), __global const entry *parts, uint count) {
    DECLARE_VIEW(c);
    uint at = get_global_id(0), size = c.rows * c.columns;
    if (at >= size) return;
    entry sum = ZERO;
    BY_EIGHTS for (uint part = 0; part < count; part++) sum += parts[(ulong)part * size + at];
    AT(c, at / c.columns, at % c.columns) += sum;
}

// The sum of the sizes in each column.
KERNEL column_norms(VIEW_ARGUMENTS(a), __global real *norms) {
    DECLARE_VIEW(a);
    uint column = get_global_id(0);
    if (column >= a.columns) return;
    real sum = 0;
    BY_EIGHTS for (uint row = 0; row < a.rows; row++) sum += size_of(AT(a, row, column));
    norms[column] = sum;
}

// c −= a·b, with no panels to prepare. A group has a square of c.
KERNEL subtract(VIEW_ARGUMENTS(c), VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(b)) {
    DECLARE_VIEW(c); DECLARE_VIEW(a); DECLARE_VIEW(b);
    FIND_SQUARE(c);
    __local Square squares[2];
    entry own[SHARE];
    remainder_of(own, c, a, b, top, left, a.columns, squares);
    EACH_SHARE(s) put(c, top + ROW(s), left + COLUMN, own[s]);
}

// Solves t·x = b for the square of b at (top, left), in place, when those above it are solved. It
// substitutes, since multiplying by an inverse would lose accuracy on an ill-conditioned triangle.
INLINE void solve_square(View t, View b, uint top, uint left, uint unit, __local Square *squares) {
    entry own[SHARE], corner[SHARE], diagonal[SHARE], reciprocal[SHARE];
    remainder_of(own, b, t, b, top, left, top, squares);
    fetch(corner, t, top, top);
    publish(corner, t, squares);
    SYNC_GLOBAL;
    EACH_SHARE(s) {
        diagonal[s] = unit || top + ROW(s) >= t.rows ? ONE : squares[0].at[ROW(s)][ROW(s)];
        reciprocal[s] = quotient(ONE, diagonal[s]);
    }

    // In each turn some items solve their rows, and all those below take the solutions away.
    ONE_BY_ONE for (uint first = 0; first < SIDE; first += SHARE) {
        if (ROW(0) == first) EACH_SHARE(s) {
            entry x = quotient_by(own[s], diagonal[s], reciprocal[s]);
            squares[1].at[first + s][COLUMN] = x;
            EACH_SHARE(r) if (r > s) own[r] = less(own[r], squares[0].at[first + r][first + s], x);
        }
        SYNC;
        if (ROW(0) > first) EACH_SHARE(e) {
            entry x = squares[1].at[first + e][COLUMN];
            EACH_SHARE(s) own[s] = less(own[s], squares[0].at[ROW(s)][first + e], x);
        }
    }
    EACH_SHARE(s) put(b, top + ROW(s), left + COLUMN, squares[1].at[ROW(s)][COLUMN]);
    SYNC_GLOBAL;
}

// b becomes t⁻¹·b, for a lower triangle t. A group has SIDE columns of b.
KERNEL substitute(VIEW_ARGUMENTS(t), VIEW_ARGUMENTS(b), uint unit) {
    DECLARE_VIEW(t); DECLARE_VIEW(b);
    __local Square squares[2];
    EACH_SQUARE(top, t.rows) solve_square(t, b, top, get_group_id(0) * SIDE, unit, squares);
}

// Factors the square on the diagonal at `top`, when the rows above it are done. A pivot that is not
// positive stays on the diagonal, for the host to find. Everything after it is then meaningless.
INLINE void factor_square(View u, View adjoint, uint top, __local Square *squares) {
    entry own[SHARE], taken[SHARE];  // summed apart, so that a large entry is rounded only once
    remainder_of(own, u, adjoint, u, top, top, top, squares);
    EACH_SHARE(s) taken[s] = ZERO;
    ONE_BY_ONE for (uint j = 0; j < SIDE; j++) {
        EACH_SHARE(s) if (ROW(s) == j) squares[0].at[j][COLUMN] = own[s] + taken[s];
        SYNC_GLOBAL;
        if (ITEM < SIDE) {
            real pivot = real_part(squares[0].at[j][j]);
            entry x = over_real(squares[0].at[j][COLUMN], root(pivot));
            squares[1].at[j][COLUMN] = COLUMN == j ? from_real(pivot > 0 ? root(pivot) : pivot) : x;
        }
        SYNC;
        __local entry *row = squares[1].at[j];
        EACH_SHARE(s) taken[s] = less(taken[s], conjugate(row[ROW(s)]), row[COLUMN]);
    }
    EACH_SHARE(s)
        if (COLUMN >= ROW(s)) put(u, top + ROW(s), top + COLUMN, squares[1].at[ROW(s)][COLUMN]);
    SYNC_GLOBAL;
}

// The upper triangle of a small Hermitian matrix becomes its Cholesky factor. One group does it.
KERNEL cholesky(VIEW_ARGUMENTS(u)) {
    DECLARE_VIEW(u);
    __local Square squares[2];
    View adjoint = {u.first, u.across, u.down, u.columns, u.rows, 1};
    EACH_SQUARE(top, u.rows) {
        factor_square(u, adjoint, top, squares);
        for (uint left = top + SIDE; left < u.columns; left += SIDE)
            solve_square(adjoint, u, top, left, 0, squares);
    }
}
