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

// Over the items that have one column. `sums` holds each item's, and k is the column of squares.
INLINE Sum merged_down(__local Sum *sums, uint column, uint k) {
    Sum sum = {ZERO, NO_EXPONENT};
    int power = 1 + (column == k);
    sums += column;
    UNROLL for (uint s = 0; s < GROUP_SIZE; s += SIDE)
        sum.exponent = max(sum.exponent, sums[s].exponent);
    UNROLL for (uint s = 0; s < GROUP_SIZE; s += SIDE)
        sum.value += sums[s].value * two_to(power * (sums[s].exponent - sum.exponent));
    return sum;
}

// What reflector k does to an item's COLUMN. Its `scale` is for column k times 2^−exponent.
typedef struct {
    Reflector h;
    int exponent;
    entry along, change;  // vᴴ by the column, and the multiple of v that the column loses
} Effect;

// From the items' products by column k below row k, and from the COLUMN's and k's entries in it.
INLINE Effect effect_of(uint k, __local Sum *sums, entry above, entry alpha) {
    Sum product = merged_down(sums, COLUMN, k), squares = merged_down(sums, k % SIDE, k);
    bool needed = squares.exponent != NO_EXPONENT || size_of(alpha - conjugate(alpha)) > 0;
    Effect e;
    e.exponent = needed ? max(squares.exponent, exponent_of(size_of(alpha))) : 0;
    real rest = real_part(squares.value) * two_to(2 * (squares.exponent - e.exponent));
    e.h = reflector_for(alpha * two_to(-e.exponent), rest, needed);
    entry scaled = product.value * two_to(product.exponent - e.exponent);
    e.along = less(times(e.h.lead, above), -conjugate(e.h.scale), scaled);
    e.change = COLUMN > k ? times(conjugate(e.h.tau), e.along) : ZERO;
    return e;
}

// Writes row k of V and of R, and column k of N.
INLINE void record(uint k, Effect e, entry above, View a, View r, View n) {
    if (get_group_id(0) || ITEM >= SIDE) return;
    entry beta = from_real(e.h.beta * two_to(e.exponent));
    if (COLUMN <= k) put(n, COLUMN, k, COLUMN < k ? -conjugate(e.along) : diagonal_of(e.h));
    if (COLUMN >= k) put(a, k, COLUMN, COLUMN > k ? ZERO : e.h.lead);
    if (COLUMN >= k) put(r, k, COLUMN, COLUMN > k ? above - e.change : beta);
}

// A leaf of at most SIDE columns becomes V, while `r` gets R and `n` gets N. This is the form for
// any device. Launch j applies reflector j − 1, and multiplies column j by every column. The next
// launch finds those products in `posts`, a row for each group, and after them row j as it was.
KERNEL reflect_step(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(r), VIEW_ARGUMENTS(n), __global Sum *posts) {
    DECLARE_VIEW(a); DECLARE_VIEW(r); DECLARE_VIEW(n);
    __local Sum sums[GROUP_SIZE];
    __local entry v[GROUP_SIZE], next[GROUP_SIZE], changes[SIDE];
    uint j = get_global_offset(0), k = j - 1, groups = get_num_groups(0), group = get_group_id(0);
    __global Sum *read = posts + k % 2 * (groups + 1) * SIDE;
    __global Sum *written = posts + j % 2 * (groups + 1) * SIDE;

    Sum sum = {ZERO, NO_EXPONENT};
    BY_EIGHTS for (uint g = ITEM / SIDE; j && g < groups; g += GROUP_SIZE / SIDE)
        sum = merged(sum, read[g * SIDE + COLUMN], 1 + (COLUMN == k));
    sums[ITEM] = sum;
    SYNC;
    entry above = j ? read[groups * SIDE + COLUMN].value : ZERO;
    Effect e = effect_of(k, sums, above, j ? read[groups * SIDE + k].value : ZERO);
    if (ITEM < SIDE) changes[COLUMN] = e.change;
    if (j) record(k, e, above, a, r, n);
    SYNC;

    sum.value = ZERO, sum.exponent = NO_EXPONENT;
    EACH_STEP(top, group * GROUP_SIZE, a.rows, groups * GROUP_SIZE) {
        uint row = top + ITEM;  // here an item has a row, and below it has a column
        v[ITEM] = j && row >= j ? times(get(a, row, k) * two_to(-e.exponent), e.h.scale) : ZERO;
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
            entry y = COLUMN == k ? v[NTH(s)] : less(x[s], v[NTH(s)], e.change);
            if (j && COLUMN >= k && i >= j) put(a, i, COLUMN, y);
            if (i == j) written[groups * SIDE + COLUMN].value = y;
            entry multiplier = next[NTH(s)] * factor;
            own.value = less(own.value, -conjugate(multiplier), COLUMN == j ? multiplier : y);
        }
        sum = merged(sum, own, 1 + (COLUMN == j));
        SYNC_GLOBAL;
    }
    sums[ITEM] = sum;
    SYNC;
    if (ITEM < SIDE) written[group * SIDE + COLUMN] = merged_down(sums, COLUMN, j);
}

// The form in one launch. An item keeps DEPTH entries of its COLUMN. Groups trade their products,
// and the first group its row j, through stamped posts, and with bounded waits, as in pivots.cl.
#define DEPTH (2 * SIDE)
#define PARTS (GROUP_SIZE / SIDE)
#define SUM_WORDS (ENTRY_WORDS + 1)
#define LOOKS_AT_ONCE 4

typedef union {
    Sum sum;
    uint words[SUM_WORDS];
} Words;

INLINE void post(__global volatile ulong *to, Sum sum, ulong stamped) {
    Words x = {sum};
    UNROLL for (uint w = 0; w < SUM_WORDS; w++) to[w * SIDE + COLUMN] = stamped | x.words[w];
}

// `late` gains bits if the post is not there yet.
INLINE Sum posted(__global volatile ulong *from, ulong stamped, ulong *late) {
    Words x;
    UNROLL for (uint w = 0; w < SUM_WORDS; w++) {
        ulong word = from[w * SIDE + COLUMN] ^ stamped;
        x.words[w] = (uint)word, *late |= word >> 32;
    }
    return x.sum;
}

KERNEL reflect_leaf(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(r), VIEW_ARGUMENTS(n),
                    __global volatile ulong *posts, uint stamp, uint patience,
                    __global volatile uint *status) {
    DECLARE_VIEW(a); DECLARE_VIEW(r); DECLARE_VIEW(n);
    __local Sum sums[GROUP_SIZE];
    __local entry column[PARTS][DEPTH], row[SIDE];
    __local int exponents[PARTS];
    uint groups = get_num_groups(0), group = get_group_id(0), part = ITEM / SIDE;
    uint top = (group * PARTS + part) * DEPTH;

    // A row that is done has gone back to `a`, and its entries here are zeros.
    entry x[DEPTH];
    IN_REGISTERS for (uint s = 0; s < DEPTH; s++) x[s] = get(a, top + s, COLUMN);
    EACH_STEP(j, 0, a.columns, 1) {
        __global volatile ulong *set = posts + j % 2 * (groups + 1) * SIDE * SUM_WORDS;
        ulong stamped = (ulong)(stamp + j) << 32;
        Sum own = {ZERO, 0};
        if (!top) {
            IN_REGISTERS for (uint s = 0; s < SIDE; s++) {
                own.value = s == j ? x[s] : own.value;
                x[s] = s == j ? ZERO : x[s];
            }
            post(set + groups * SIDE * SUM_WORDS, own, stamped);
            if (COLUMN < j) put(a, j, COLUMN, own.value);
        }
        if (COLUMN == j) {
            real largest[4] = {0};
            IN_REGISTERS for (uint s = 0; s < DEPTH; s++)
                largest[s % 4] = fmax(largest[s % 4], size_of(x[s]));
            real size = fmax(fmax(largest[0], largest[1]), fmax(largest[2], largest[3]));
            int exponent = exponent_of(size);
            real factor = exponent == NO_EXPONENT ? 0 : two_to(-exponent);
            IN_REGISTERS for (uint s = 0; s < DEPTH; s++) column[part][s] = x[s] *= factor;
            exponents[part] = exponent;
        }
        SYNC;

        entry products[4] = {ZERO, ZERO, ZERO, ZERO};
        IN_REGISTERS for (uint s = 0; s < DEPTH; s++)
            products[s % 4] = less(products[s % 4], -conjugate(column[part][s]), x[s]);
        own.value = products[0] + products[1] + (products[2] + products[3]);
        own.exponent = exponents[part];
        sums[ITEM] = own;
        SYNC;
        if (!part) post(set + group * SIDE * SUM_WORDS, merged_down(sums, COLUMN, j), stamped);
        SYNC_GLOBAL;

        // The post after the last group's is the row.
        own.value = ZERO, own.exponent = NO_EXPONENT;
        for (uint first = part, looks = 0; first <= groups; looks++) {
            ulong late = 0;
            Sum seen[LOOKS_AT_ONCE];
            UNROLL for (uint s = 0; s < LOOKS_AT_ONCE; s++) {
                uint poster = min(first + s * PARTS, groups);
                seen[s] = posted(set + poster * SIDE * SUM_WORDS, stamped, &late);
            }
            if (late && !gives_up(looks, patience, status)) continue;
            UNROLL for (uint s = 0; s < LOOKS_AT_ONCE; s++, first += PARTS) {
                if (first < groups) own = merged(own, seen[s], 1 + (COLUMN == j));
                if (first == groups) row[COLUMN] = seen[s].value;
            }
        }
        sums[ITEM] = own;
        SYNC;

        Effect e = effect_of(j, sums, row[COLUMN], row[j]);
        record(j, e, row[COLUMN], a, r, n);
        entry to_v = e.h.scale * two_to(exponents[part] - e.exponent);
        entry factor = COLUMN == j ? -to_v : times(to_v, e.change);
        IN_REGISTERS for (uint s = 0; s < DEPTH; s++)
            x[s] = less(COLUMN == j ? ZERO : x[s], column[part][s], factor);
        SYNC_GLOBAL;
    }
    IN_REGISTERS for (uint s = 0; s < DEPTH; s++)
        if (top + s >= a.columns) put(a, top + s, COLUMN, x[s]);
}

// Making a Hermitian matrix tridiagonal, RUN columns at a time. Its norm must be about 1. Two
// kernels take turns, and leave `a` as it was but for the rows that they have finished, which hold
// the reflectors. The caller then subtracts V·Wᴴ + W·Vᴴ. Each vector is a row of `work`, in the
// order of `Reduction` in engines/matrices.py.
//
// With a `stride` of 2, entry (i, j) is zero wherever i + j is even, and so half the rows are idle.
#define RUN 32
#define LINES (SIDE / 4)
enum { V = 0, W = RUN, V_AGAIN = 2 * RUN, DIAGONAL = 3 * RUN, BESIDE, N_DIAGONAL };
enum { X = N_DIAGONAL + 1, Y, DOTS, TAU };

// A column whose squares sum to less is taken to be zeros.
#define NEGLIGIBLE two_to(REAL_BYTES == 8 ? -240 : -90)

// The rows below j that are not idle.
INLINE uint busy_rows(View a, uint j, uint stride) { return (a.rows - j - 1) / stride; }

// Puts the group's `count` numbers in `parts`, and sums each down to the eight that `total` adds.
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
}

INLINE entry total(__local entry *parts, uint s) {
    entry sum = ZERO;
    UNROLL for (uint e = 0; e < 8; e++) sum += parts[s * GROUP_SIZE + e];
    return sum;
}

// The lines that v multiplies are the busy rows of `a`, and then the earlier vs and ws in turn.
// This is the row of one, in `a` or in `work`.
INLINE uint row_of(uint line, uint busy, uint j, uint stride) {
    return line < busy ? j + stride * (line + 1) : (line - busy) % 2 * W + (line - busy) / 2;
}

// Makes reflector j from X, and multiplies the lines by its v. A group has LINES of them. Each
// group reads all of X anyway, so each finds the reflector for itself.
KERNEL reduce_product(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(work), uint stride) {
    DECLARE_VIEW(a); DECLARE_VIEW(work);
    __local entry parts[(LINES + 1) * GROUP_SIZE];
    uint j = get_global_offset(0), busy = busy_rows(a, j, stride), first = get_group_id(0) * LINES;
    __global entry *x = &AT(work, X, 0), *lines[LINES], *own = x;
    entry sums[LINES + 1];
    UNROLL for (uint s = 0; s < LINES; s++) {
        uint line = first + s, row = row_of(line, busy, j, stride);
        lines[s] = line < busy ? &AT(a, row, 0) : line < busy + 2 * j ? &AT(work, row, 0) : x;
        own = s == ITEM ? lines[s] : own;
        sums[s] = ZERO;
    }
    entry alpha = x[j + 1], leading = own[j + 1];
    real rest = 0;
    for (uint i = ITEM; i < a.rows; i += 2 * GROUP_SIZE) {  // from 0, so that reads are aligned
        uint at[2] = {i, i + GROUP_SIZE};
        entry factors[2], ys[2][LINES];
        UNROLL for (uint e = 0; e < 2; e++) {
            bool counts = j + 1 < at[e] && at[e] < a.rows;
            factors[e] = counts ? x[at[e]] : ZERO;
            UNROLL for (uint s = 0; s < LINES; s++) ys[e][s] = counts ? lines[s][at[e]] : ZERO;
        }
        UNROLL for (uint e = 0; e < 2; e++) {
            rest += square_of(factors[e]);
            UNROLL for (uint s = 0; s < LINES; s++) {
                entry y = first + s < busy ? ys[e][s] : conjugate(ys[e][s]);
                sums[s] = less(sums[s], y, -factors[e]);
            }
        }
    }
    sums[LINES] = from_real(rest);
    add_up(sums, LINES + 1, parts);

    uint i = j + 1 + get_group_id(0) * GROUP_SIZE + ITEM, line = first + ITEM;
    if (ITEM >= LINES && i >= a.rows) return;
    rest = real_part(total(parts, LINES));
    Reflector h = reflector_for(alpha, rest, square_of(alpha) + rest > NEGLIGIBLE);
    if (i < a.rows)
        AT(work, V + j, i) = AT(work, V_AGAIN + j, i) = i > j + 1 ? times(x[i], h.scale) : h.lead;
    if (ITEM < LINES && line < busy + 2 * j) {
        entry y = times(line < busy ? leading : conjugate(leading), h.lead);
        y = less(y, -total(parts, ITEM), h.scale);
        AT(work, line < busy ? Y : DOTS, row_of(line, busy, j, stride)) = y;
    }
    if (line) return;
    AT(work, BESIDE, j) = from_real(h.beta);
    AT(work, N_DIAGONAL, j) = diagonal_of(h);
    AT(work, TAU, 0) = h.tau;
}

// Makes the w of reflector j − 1, and puts in X column j as it now is. An item has one entry.
KERNEL reduce_step(VIEW_ARGUMENTS(a), VIEW_ARGUMENTS(work), uint stride) {
    DECLARE_VIEW(a); DECLARE_VIEW(work);
    __local entry parts[GROUP_SIZE], dots[2 * RUN], at_j[2 * RUN];
    uint j = get_global_offset(0), k = j - 1, i = get_group_id(0) * GROUP_SIZE + ITEM;
    bool earlier = ITEM % RUN + 1 < j;
    if (ITEM < 2 * RUN) dots[ITEM] = earlier ? AT(work, DOTS, ITEM) : ZERO;
    if (ITEM < 2 * RUN) at_j[ITEM] = earlier ? AT(work, ITEM, j) : ZERO;
    entry overlap = ZERO;  // of v and Y, which have no place in common with a stride of 2
    for (uint first = j + ITEM; j && stride == 1 && first < a.rows; first += 8 * GROUP_SIZE)
        UNROLL for (uint e = first; e < first + 8 * GROUP_SIZE; e += GROUP_SIZE)
            if (e < a.rows) overlap = less(overlap, -conjugate(AT(work, V + k, e)), AT(work, Y, e));
    add_up(&overlap, 1, parts);
    if (i < j || i >= a.rows) return;

    entry x = conjugate(AT(a, j, i));
    if (j) {
        entry y = (i - k) % stride ? ZERO : AT(work, Y, i);
        entry y_j = stride > 1 ? ZERO : AT(work, Y, j);
        entry tau = AT(work, TAU, 0), v = AT(work, V + k, i), v_j = AT(work, V + k, j);
        real half_overlap = real_part(total(parts, 0)) / 2;
        for (uint first = 0; first < k; first += 16) {  // past k, the factors are zeros
            entry vs[16], ws[16];
            IN_REGISTERS for (uint s = 0; s < 16; s++)
                vs[s] = AT(work, V + first + s, i), ws[s] = AT(work, W + first + s, i);
            IN_REGISTERS for (uint s = 0, l = first; s < 16; s++, l++) {
                y = less(less(y, vs[s], dots[W + l]), ws[s], dots[V + l]);
                y_j = less(less(y_j, at_j[V + l], dots[W + l]), at_j[W + l], dots[V + l]);
                x = less(less(x, vs[s], conjugate(at_j[W + l])), ws[s], conjugate(at_j[V + l]));
                half_overlap -= real_part(times(conjugate(dots[V + l]), dots[W + l]));
            }
        }
        entry w = times(tau, y) - v * (square_of(tau) * half_overlap);
        entry w_j = times(tau, y_j) - v_j * (square_of(tau) * half_overlap);
        x = less(less(x, v, conjugate(w_j)), w, conjugate(v_j));
        AT(work, W + k, i) = w;
        AT(a, k, i) = v;
    }
    AT(work, X, i) = x;
    if (i == j) AT(work, DIAGONAL, j) = x;
}
