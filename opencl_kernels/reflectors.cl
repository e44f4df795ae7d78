// Included by leaves.cl: Householder's reflectors, for the leaf of QR and for making a Hermitian
// matrix tridiagonal. They follow LAPACK's: H = I − tau·v·vᴴ, where v begins with 1, and Hᴴ·x is a
// real `beta` followed by zeros. As in pivots.cl, a launch's global offset is its column.
//
// Several reflectors make I + V·N⁻¹·Vᴴ, where the upper triangle N is −VᴴV above its diagonal and
// −1/tau on it. One that changes nothing has zeros for v, and +1 there.

typedef struct {
    real beta;
    entry tau, lead, scale;  // v is `lead`, and then the rest of x times `scale`
} Reflector;

// x begins with `alpha`, and `rest` is the sum of the squares of its other entries.
INLINE Reflector reflector_for(entry alpha, real rest, bool needed) {
    Reflector h = {real_part(alpha), ZERO, ZERO, ZERO};
    if (!needed) return h;
    h.beta = -copysign(root(square_of(alpha) + rest), real_part(alpha));
    h.tau = over_real(from_real(h.beta) - alpha, h.beta);
    h.lead = ONE;
    h.scale = quotient(ONE, alpha - from_real(h.beta));
    return h;
}

INLINE entry diagonal_of(Reflector h) { return size_of(h.lead) > 0 ? quotient(-ONE, h.tau) : ONE; }

// QR. A column may have any scale, so its entries are divided by 2^exponent before they multiply.
// Its own squares have that factor twice.
typedef struct {
    entry value;
    int exponent;
} Sum;

#define NO_EXPONENT (-4 * MAX_EXPONENT)

INLINE int exponent_of(real size) {
    return size > 0 ? clamp(ilogb(size), 2 - MAX_EXPONENT, MAX_EXPONENT - 2) : NO_EXPONENT;
}

INLINE real two_to(int exponent) { return shifted(1, max(exponent, 4 - 2 * MAX_EXPONENT)); }

INLINE Sum merged(Sum p, Sum q, int power) {
    int top = max(p.exponent, q.exponent);
    Sum sum = {p.value * two_to(power * (p.exponent - top)), top};
    sum.value += q.value * two_to(power * (q.exponent - top));
    return sum;
}

// Over the items that have the same COLUMN.
INLINE Sum merged_down(Sum own, int power, __local Sum *sums) {
    sums[ITEM] = own;
    SYNC;
    Sum sum = sums[COLUMN];
    UNROLL for (uint s = SIDE; s < GROUP_SIZE; s += SIDE) sum = merged(sum, sums[s + COLUMN], power);
    return sum;
}

// A leaf of at most SIDE columns becomes V, while `r` gets R and `n` gets N. Launch j applies
// reflector j − 1, and multiplies column j by every column. The next launch finds those products
// in `posts`, a row for each group, and after them row j as it was.
KERNEL reflect_step(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(r), VIEW_ARGUMENTS(n), __global Sum *posts) {
    DECLARE_VIEW(a); DECLARE_VIEW(r); DECLARE_VIEW(n);
    __local Sum sums[GROUP_SIZE];
    __local entry v[GROUP_SIZE], next[GROUP_SIZE], changes[SIDE];
    __local real rest;
    uint j = get_global_offset(0), k = j - 1, groups = get_num_groups(0), group = get_group_id(0);
    __global Sum *read = posts + k % 2 * (groups + 1) * SIDE;
    __global Sum *written = posts + j % 2 * (groups + 1) * SIDE;

    Sum sum = {ZERO, NO_EXPONENT};
    BY_EIGHTS for (uint g = ITEM / SIDE; j && g < groups; g += GROUP_SIZE / SIDE)
        sum = merged(sum, read[g * SIDE + COLUMN], 1 + (COLUMN == k));
    sum = merged_down(sum, 1 + (COLUMN == k), sums);
    entry alpha = j ? read[groups * SIDE + k].value : ZERO;
    entry above = j ? read[groups * SIDE + COLUMN].value : ZERO;
    bool needed = sum.exponent != NO_EXPONENT || size_of(alpha - conjugate(alpha)) > 0;
    int exponent = needed ? max(sum.exponent, exponent_of(size_of(alpha))) : 0;
    sum.value *= two_to((1 + (COLUMN == k)) * (sum.exponent - exponent));
    if (ITEM == k) rest = real_part(sum.value);
    SYNC;

    real weight = two_to(-exponent);
    Reflector h = reflector_for(alpha * weight, j ? rest : 0, needed);
    entry along = less(times(h.lead, above), -conjugate(h.scale), sum.value);  // vᴴ by this column
    entry change = COLUMN >= j ? times(conjugate(h.tau), along) : ZERO;
    if (ITEM < SIDE) changes[COLUMN] = change;
    if (j && !group && ITEM < SIDE) {
        if (COLUMN <= k) put(n, COLUMN, k, COLUMN < k ? -conjugate(along) : diagonal_of(h));
        if (COLUMN >= k) put(a, k, COLUMN, COLUMN > k ? ZERO : h.lead);
        if (COLUMN >= k) put(r, k, COLUMN, COLUMN > k ? above - change : from_real(h.beta / weight));
    }
    SYNC;

    sum.value = ZERO, sum.exponent = NO_EXPONENT;
    EACH_STEP(top, group * GROUP_SIZE, a.rows, groups * GROUP_SIZE) {
        uint row = top + ITEM;  // here an item has a row, and below it has a column
        v[ITEM] = j && row >= j ? times(get(a, row, k) * weight, h.scale) : ZERO;
        next[ITEM] = row > j ? less(get(a, row, j), v[ITEM], changes[j % SIDE]) : ZERO;
        SYNC_GLOBAL;
        entry x[SIDE];
        real largest = 0;
        IN_REGISTERS for (uint s = 0; s < SIDE; s++) {
            x[s] = top + NTH(s) >= j ? get(a, top + NTH(s), COLUMN) : ZERO;
            largest = fmax(largest, size_of(next[NTH(s)]));
        }
        Sum own = {ZERO, exponent_of(largest)};
        real factor = largest > 0 ? two_to(-own.exponent) : 0;
        IN_REGISTERS for (uint s = 0; s < SIDE; s++) {
            uint i = top + NTH(s);
            entry y = COLUMN == k ? v[NTH(s)] : less(x[s], v[NTH(s)], change);
            if (j && COLUMN >= k && i >= j) put(a, i, COLUMN, y);
            if (i == j) written[groups * SIDE + COLUMN].value = y;
            entry multiplier = next[NTH(s)] * factor;
            own.value = less(own.value, -conjugate(multiplier), COLUMN == j ? multiplier : y);
        }
        sum = merged(sum, own, 1 + (COLUMN == j));
        SYNC_GLOBAL;
    }
    sum = merged_down(sum, 1 + (COLUMN == j), sums);
    if (ITEM < SIDE) written[group * SIDE + COLUMN] = sum;
}

// Making a Hermitian matrix tridiagonal, RUN columns at a time. Its norm must be about 1. Two
// kernels take turns, and leave `a` as it was but for the rows that they have finished, which hold
// the reflectors. The caller then subtracts V·Wᴴ + W·Vᴴ. Each vector is a row of `work`, in the
// order of `Reduction` in engines/matrices.py.
//
// With a `stride` of 2, entry (i, j) is zero wherever i + j is even, and so half the rows are idle.
#define RUN 32
#define LINES 4
enum { V = 0, W = RUN, V_AGAIN = 2 * RUN, DIAGONAL = 3 * RUN, BESIDE, N_DIAGONAL };
enum { X = N_DIAGONAL + 1, Y, DOTS, PARTS, TAU };

// A column whose squares sum to less is taken to be zeros.
#define NEGLIGIBLE two_to(REAL_BYTES == 8 ? -240 : -90)

// The rows below j that are not idle.
INLINE uint busy_rows(View a, uint j, uint stride) { return (a.rows - j - 1) / stride; }

// Every item learns the group's totals of `count` numbers.
INLINE void add_up(entry *own, uint count, __local entry *parts) {
    UNROLL for (uint s = 0; s < count; s++) parts[s * GROUP_SIZE + ITEM] = own[s];
    SYNC;
    if (ITEM < 8 * count) {
        __local entry *first = parts + ITEM / 8 * GROUP_SIZE + ITEM % 8;
        entry sum = ZERO;
        IN_REGISTERS for (uint e = 0; e < GROUP_SIZE; e += 8) sum += first[e];
        *first = sum;
    }
    SYNC;
    UNROLL for (uint s = 0; s < count; s++) {
        own[s] = ZERO;
        UNROLL for (uint e = 0; e < 8; e++) own[s] += parts[s * GROUP_SIZE + e];
    }
}

// Makes reflector j from X, and multiplies its v by the rows of `a` and by the earlier vs and ws.
// A group has LINES of those. Each group reads all of X anyway, so each finds the reflector.
KERNEL reduce_product(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(work), uint stride) {
    DECLARE_VIEW(a); DECLARE_VIEW(work);
    __local entry parts[(LINES + 1) * GROUP_SIZE];
    uint j = get_global_offset(0), busy = busy_rows(a, j, stride), group = get_group_id(0);
    __global entry *x = &AT(work, X, 0), *lines[LINES];
    uint places[LINES];
    entry sums[LINES + 1];
    UNROLL for (uint s = 0; s < LINES; s++) {
        uint line = group * LINES + s, earlier = line - busy;
        places[s] = line < busy ? j + stride * (line + 1) : earlier % 2 * W + earlier / 2 % RUN;
        lines[s] = line < busy ? &AT(a, places[s], 0) : earlier < 2 * j ? &AT(work, places[s], 0) : x;
        sums[s] = ZERO;
    }
    real rest = 0;
    BY_FOURS for (uint i = j + 2 + ITEM; i < a.rows; i += GROUP_SIZE) {
        rest += square_of(x[i]);
        UNROLL for (uint s = 0; s < LINES; s++) {
            entry y = lines[s][i];
            sums[s] = less(sums[s], group * LINES + s < busy ? y : conjugate(y), -x[i]);
        }
    }
    sums[LINES] = from_real(rest);
    add_up(sums, LINES + 1, parts);

    rest = real_part(sums[LINES]);
    Reflector h = reflector_for(x[j + 1], rest, square_of(x[j + 1]) + rest > NEGLIGIBLE);
    for (uint i = j + 1 + group * GROUP_SIZE + ITEM; i < a.rows; i += get_global_size(0))
        AT(work, V + j, i) = AT(work, V_AGAIN + j, i) = i > j + 1 ? times(x[i], h.scale) : h.lead;
    if (ITEM) return;
    entry overlap = ZERO;
    UNROLL for (uint s = 0; s < LINES; s++) {
        uint line = group * LINES + s, i = places[s];
        entry first = line < busy ? lines[s][j + 1] : conjugate(lines[s][j + 1]);
        entry y = less(times(first, h.lead), -sums[s], h.scale);
        if (line < busy + 2 * j) AT(work, line < busy ? Y : DOTS, i) = y;
        if (line < busy)
            overlap = less(overlap, -conjugate(i > j + 1 ? times(x[i], h.scale) : h.lead), y);
    }
    AT(work, PARTS, group) = overlap;
    if (group) return;
    AT(work, BESIDE, j) = from_real(h.beta);
    AT(work, N_DIAGONAL, j) = diagonal_of(h);
    AT(work, TAU, 0) = h.tau;
}

// Makes the w of reflector j − 1, and puts in X column j as it now is. An item has one entry.
KERNEL reduce_step(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(work), uint stride) {
    DECLARE_VIEW(a); DECLARE_VIEW(work);
    __local entry parts[GROUP_SIZE], dots[2 * RUN], at_j[2 * RUN];
    uint j = get_global_offset(0), k = j - 1, i = get_group_id(0) * GROUP_SIZE + ITEM;
    uint groups = j ? max(1u, ceil_div(busy_rows(a, k, stride) + 2 * k, LINES)) : 0;
    if (ITEM < 2 * RUN && ITEM % RUN + 1 < j) {
        dots[ITEM] = AT(work, DOTS, ITEM);
        at_j[ITEM] = AT(work, ITEM, j);
    }
    entry overlap = ZERO;
    for (uint g = ITEM; g < groups; g += GROUP_SIZE) overlap += AT(work, PARTS, g);
    add_up(&overlap, 1, parts);
    if (i < j || i >= a.rows) return;

    entry x = conjugate(AT(a, j, i));
    if (j) {
        entry y = (i - k) % stride ? ZERO : AT(work, Y, i), y_j = stride > 1 ? ZERO : AT(work, Y, j);
        real half_overlap = real_part(overlap) / 2;
        BY_EIGHTS for (uint l = 0; l < k; l++) {
            entry v = AT(work, V + l, i), w = AT(work, W + l, i);
            y = less(less(y, v, dots[W + l]), w, dots[V + l]);
            y_j = less(less(y_j, at_j[V + l], dots[W + l]), at_j[W + l], dots[V + l]);
            x = less(less(x, v, conjugate(at_j[W + l])), w, conjugate(at_j[V + l]));
            half_overlap -= real_part(times(conjugate(dots[V + l]), dots[W + l]));
        }
        entry tau = AT(work, TAU, 0), v = AT(work, V + k, i), v_j = AT(work, V + k, j);
        entry w = times(tau, y) - v * (square_of(tau) * half_overlap);
        entry w_j = times(tau, y_j) - v_j * (square_of(tau) * half_overlap);
        x = less(less(x, v, conjugate(w_j)), w, conjugate(v_j));
        AT(work, W + k, i) = w;
        AT(a, k, i) = v;
    }
    AT(work, X, i) = x;
    if (i == j) AT(work, DIAGONAL, j) = x;
}
