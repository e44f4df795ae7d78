// Included by leaves.cl: the eigenvalues and eigenvectors of D + z·zᵀ, for a diagonal D whose
// `count` poles ascend, and are well apart. The eigenvalues are the roots of
//
//     f(x) = 1 + Σ z_i² / (pole_i − x)
//
// one above each pole. A root is kept as an offset from its nearer pole, so that its distance from
// every pole is accurate. The rows of `table` are in the order of `Merging` in engines/matrices.py.

enum { POLES, WEIGHTS, ORIGINS, OFFSETS, EXACT_WEIGHTS };
enum { PLACES = EXACT_WEIGHTS + 1, SOURCES, FIRSTS, SECONDS, COSINES, SINES };

#define ROOTS 8
#define CELL(row, i) real_part(AT(table, row, i))

#if REAL_BYTES == 8
#define BITS ulong
#else
#define BITS uint
#endif

// Bisects the bits of the offset, so it ends in a fixed number of steps with the last bit known.
// A group has ROOTS roots, and each one's sum is shared among the items.
KERNEL secular_roots(VIEW_ARGUMENTS(table), uint count, real reach) {
    DECLARE_VIEW(table);
    __local real parts[2][GROUP_SIZE];
    uint wanted = get_group_id(0) * ROOTS + ITEM % ROOTS, r = min(wanted, count - 1);
    bool last = r + 1 == count;
    real origin = CELL(POLES, r), sign = 1;
    real size = last ? reach : (CELL(POLES, r + 1) - origin) / 2;
    BITS low = PASTE(as_, BITS)(two_to(2 - MAX_EXPONENT)), high = PASTE(as_, BITS)(size);
    ONE_BY_ONE for (uint step = 0; step < 8 * REAL_BYTES; step++) {
        real f = 0;
        BY_FOURS for (uint i = ITEM / ROOTS; i < count; i += GROUP_SIZE / ROOTS)
            f += CELL(WEIGHTS, i) * (CELL(WEIGHTS, i) / (CELL(POLES, i) - origin - sign * size));
        parts[step % 2][ITEM] = f;
        SYNC;
        f = 1;
        IN_REGISTERS for (uint s = 0; s < GROUP_SIZE; s += ROOTS)
            f += parts[step % 2][s + ITEM % ROOTS];
        bool turns = !step && !last && f < 0;  // the first step finds which pole is nearer
        origin = turns ? CELL(POLES, r + 1) : origin;
        sign = turns ? -1 : sign;
        low = step && sign * f < 0 ? PASTE(as_, BITS)(size) : low;
        high = step && sign * f >= 0 ? PASTE(as_, BITS)(size) : high;
        size = PASTE(as_, REAL)(high - (high - low) / 2);
    }
    if (ITEM >= ROOTS || wanted >= count) return;
    AT(table, ORIGINS, r) = from_real(origin);
    AT(table, OFFSETS, r) = from_real(sign * size);
}

INLINE real root_less(View table, uint r, real pole) {
    return CELL(OFFSETS, r) - (pole - CELL(ORIGINS, r));
}

// The z for which those roots are exact, by Gu and Eisenstat. It makes the vectors orthogonal.
KERNEL secular_weights(VIEW_ARGUMENTS(table), uint count) {
    DECLARE_VIEW(table);
    uint i = get_global_id(0);
    if (i >= count) return;
    real pole = CELL(POLES, i), product = root_less(table, i, pole);
    BY_FOURS for (uint r = 0; r < count; r++)
        product *= r == i ? 1 : over(root_less(table, r, pole), CELL(POLES, r) - pole);
    AT(table, EXACT_WEIGHTS, i) = from_real(copysign(root(product), CELL(WEIGHTS, i)));
}

// An item fills a column of `u`, which begins as zeros, with a vector negated. Its SOURCE is a
// root, or from `count` on a pole that was set aside. Each pole has its row in PLACES. The
// rotations that set poles aside are then undone.
KERNEL secular_vectors(VIEW_ARGUMENTS(table), uint count, VIEW_ARGUMENTS(u), uint rotations) {
    DECLARE_VIEW(table); DECLARE_VIEW(u);
    uint column = get_global_id(0);
    if (column >= u.columns) return;
    uint r = (uint)CELL(SOURCES, column);
    if (r < count) {
        real squares = 0;
        BY_FOURS for (uint i = 0; i < count; i++) {
            real x = over(CELL(EXACT_WEIGHTS, i), root_less(table, r, CELL(POLES, i)));
            squares += x * x;
        }
        real scale = over(1, root(squares)), origin = CELL(ORIGINS, r), offset = CELL(OFFSETS, r);
        BY_FOURS for (uint i = 0; i < count; i++) {
            real x = over(CELL(EXACT_WEIGHTS, i), offset - (CELL(POLES, i) - origin));
            AT(u, (uint)CELL(PLACES, i), column) = from_real(x * scale);
        }
    } else {
        AT(u, (uint)CELL(PLACES, r), column) = -ONE;
    }
    for (uint i = rotations; i--;) {
        uint p = (uint)CELL(FIRSTS, i), q = (uint)CELL(SECONDS, i);
        entry x = AT(u, p, column), y = AT(u, q, column);
        AT(u, p, column) = x * CELL(COSINES, i) - y * CELL(SINES, i);
        AT(u, q, column) = x * CELL(SINES, i) + y * CELL(COSINES, i);
    }
}
