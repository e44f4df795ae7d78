// The sums of one level of Winograd's recursion. The seven products are an ordinary stack.
//
//     blocks ── expand ──► 7 × blocks of half the size ── multiply ──► 7 × tiles ── combine ──► tile
//
// Everything is dense and stacked, so a further level is the same step on seven times the count.
// An odd size is halved upwards, and what lies past the edge reads as zero. A complex entry is two
// reals that stay side by side, so sizes count reals.

#include "common.cl"

// The place of one work-item: an entry of one half-sized matrix.
#define FIND_PLACE                                                       \
    ulong id = get_global_id(0), area = (ulong)half_lines * half_width;  \
    if (id >= count * area) return;                                      \
    ulong matrix = id / area, within = id % area;                        \
    uint line = within / half_width, column = within % half_width;       \
    ulong at = (matrix * lines + line) * width + column;                 \
    ulong down = (ulong)half_lines * width;                              \
    bool has_right = column + half_width < width, has_below = line + half_lines < lines

#define SIZES uint count, uint lines, uint width, uint half_lines, uint half_width

// `of_b` says which operand this is; `transposed`, that its lines are columns of A or of B.
__kernel void expand(__global const real *restrict blocks, __global real *restrict sums, SIZES,
                     uint of_b, uint transposed) {
    FIND_PLACE;
    real right = has_right ? blocks[at + half_width] : 0, below = has_below ? blocks[at + down] : 0;
    real x11 = blocks[at], x22 = has_right && has_below ? blocks[at + down + half_width] : 0;
    real x12 = transposed ? below : right, x21 = transposed ? right : below;

    real s1 = x21 + x22, s2 = s1 - x11, t1 = x12 - x11, t2 = x22 - t1;
    __global real *to = sums + 7 * matrix * area + within;
    to[0 * area] = x11;
    to[1 * area] = of_b ? x21 : x12;
    to[2 * area] = of_b ? x22 : x12 - s2;
    to[3 * area] = of_b ? t2 - x21 : x22;
    to[4 * area] = of_b ? t1 : s1;
    to[5 * area] = of_b ? t2 : s2;
    to[6 * area] = of_b ? x22 - x12 : x11 - x21;
}

INLINE void put(__global real *to, real value, uint accumulate) {
    *to = accumulate ? *to + value : value;
}

__kernel void combine(__global const real *restrict products, __global real *restrict tiles, SIZES,
                      uint accumulate) {
    FIND_PLACE;
    __global const real *p = products + 7 * matrix * area + within;
    real u2 = p[0] + p[5 * area], u3 = u2 + p[6 * area], p5 = p[4 * area];
    put(tiles + at, p[0] + p[area], accumulate);
    if (has_right) put(tiles + at + half_width, u2 + p5 + p[2 * area], accumulate);
    if (has_below) put(tiles + at + down, u3 - p[3 * area], accumulate);
    if (has_right && has_below) put(tiles + at + down + half_width, u3 + p5, accumulate);
}
