// tile (+)= left · rightᵀ in float64, from one int8 product for each of MODULI moduli. It follows a
// file that defines `sum_planes` (planes.cl).
//
// `prepare` scales each row (scales.cl), rounds it to whole numbers, and keeps their residues.
// `multiply` finds the residues of the products. The scaling keeps every sum within half the
// product of the moduli, so `rebuild` recovers it exactly by the Chinese remainder theorem: the
// only errors are the first rounding and the last. Nearly all the arithmetic is in integers.
//
// The panel lies from byte `start` of its buffer: the scales, then a plane for each modulus. The
// host defines
//
//     MODULUS_LIST                   pairwise coprime, and at most 256
//     PRODUCT_HIGH, PRODUCT_LOW      their product, in two words of 64 bits
//     WEIGHT_LIST                    for each, the number that is 1 modulo it and 0 modulo the
//                                    others, in four words of 32 bits, lowest first

#define SURVEYS
#include "scales.cl"

__constant uint MODULUS[MODULI] = {MODULUS_LIST};
__constant uint WEIGHT[MODULI][4] = {WEIGHT_LIST};

#define PATCH_WORDS (QUADS * GROUP_SIZE)

// `residues` holds a byte for each modulus and each entry of every patch, in the order in which
// work-items hold them: residues[patch][modulus][q / 4][item][q % 4] is the word of quad q.
#define RESIDUE_ARGUMENTS                                                    \
    __global const char *restrict left, __global const char *restrict right, \
    PRODUCT_ARGUMENTS, ulong left_start, ulong right_start, __global uint *restrict residues

__kernel void prepare(UPLOAD_ARGUMENTS, __global char *restrict panel, ulong start) {
    uint sheets = plane_sheets(depth);
    Chunk chunk = find_chunk(rows, sheets);
    int shift = find_scale(panel + start, chunk.block, rows, chunk.row)->shift;
    double run[CHUNK_DEPTH];
    READ_RUN(run, chunk.block, chunk.row, chunk.number * CHUNK_DEPTH, 0, 1);

    // Each whole number, plus 2^59 to make it positive, in three parts of 20 bits.
    uint parts[CHUNK_DEPTH][3];
    UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++) {
        ulong whole = convert_long_sat_rte(shifted(run[e], shift)) + (1UL << 59);
        UNROLL for (uint i = 0; i < 3; i++) parts[e][i] = whole >> 20 * i & 0xfffff;
    }
    UNROLL for (uint t = 0; t < MODULI; t++) {
        uint p = MODULUS[t], bytes[CHUNK_DEPTH];
        uint middle = (1UL << 20) % p, top = (1UL << 40) % p, offset = p - (1UL << 59) % p;
        UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++)
            bytes[e] = (parts[e][0] + parts[e][1] * middle + parts[e][2] * top + offset) % p;
        write_chunk(panel + start + scales_bytes(count, rows), chunk, sheets, MODULI, t, bytes);
    }
}

// One work-group for each modulus and patch. `depth` is under 2^15, so no sum overflows.
__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(RESIDUE_ARGUMENTS) {
    uint patches = get_num_groups(0) / MODULI, sheets = plane_sheets(depth);
    uint t = get_group_id(0) / patches, number = get_group_id(0) % patches;
    Patch patch = PATCH(number);
    if (SKIPPED(patch)) return;

    ulong plane = (ulong)t * sheets * SHEET_BYTES;
    left += left_start + scales_bytes(left_count, rows) + plane;
    right += right_start + scales_bytes(right_count, columns) + plane;
    Planes planes = find_planes(patch, left, right, rows, columns, sheets, MODULI, 1);
    int sums[128];
    sum_planes(sums, &planes);

    uint p = MODULUS[t], inverse = 0xffffffffu / p, words[QUADS] = {0};
    UNROLL for (uint e = 0; e < 128; e++) {
        uint rest = sums[e] - mul_hi((uint)sums[e], inverse) * p;  // under 2p
        words[e / 4] |= min(rest, rest - p) << e % 4 * 8;
    }
    __global uint4 *to = (__global uint4 *)(residues + ((ulong)number * MODULI + t) * PATCH_WORDS);
    UNROLL for (uint q = 0; q < QUADS; q += 4)
        to[q / 4 * GROUP_SIZE + get_local_id(0)] =
            (uint4)(words[q], words[q + 1], words[q + 2], words[q + 3]);
}

// The number nearest zero that is congruent to a sum, given in four parts 32 bits apart.
INLINE double nearest_zero(ulong parts[4]) {
    UNROLL for (uint i = 1; i < 4; i++) parts[i] += parts[i - 1] >> 32;
    uint times = convert_uint_rte(parts[3] * (0x1p32f / PRODUCT_HIGH));
    ulong low = upsample((uint)parts[1], (uint)parts[0]), less = times * PRODUCT_LOW;
    ulong high = upsample((uint)parts[3], (uint)parts[2]) - (low < less);
    high -= times * PRODUCT_HIGH + mul_hi((ulong)times, PRODUCT_LOW);
    low -= less;
    // With a signed low word, the high one is exact in a double and the two cannot cancel.
    return (double)as_long(high + (low >> 63)) * 0x1p64 + (double)as_long(low);
}

// One work-item for each quad.
__kernel void rebuild(RESIDUE_ARGUMENTS) {
    uint number = get_global_id(0) / PATCH_WORDS, word = get_global_id(0) % PATCH_WORDS;
    Patch patch = PATCH(number);
    if (SKIPPED(patch)) return;
    uint item = word / 4 % GROUP_SIZE, q = word / 4 / GROUP_SIZE * 4 + word % 4;
    uint row = patch.row + quad_row(item, q), column = patch.column + quad_column(item, q);
    if (row >= rows || column >= columns) return;

    ulong parts[4][4] = {{0}};
    UNROLL for (uint t = 0; t < MODULI; t++) {
        uint bytes = residues[((ulong)number * MODULI + t) * PATCH_WORDS + word];
        UNROLL for (uint e = 0; e < 4; e++)
            UNROLL for (uint i = 0; i < 4; i++)
                parts[e][i] += (ulong)(bytes >> 8 * e & 255) * WEIGHT[t][i];
    }
    double quad[4];
    UNROLL for (uint e = 0; e < 4; e++) {
        int shift = find_scale(left + left_start, patch.left_block, rows, row + e / 2 * 8)->shift;
        shift += find_scale(right + right_start, patch.right_block, columns, column + e % 2)->shift;
        quad[e] = shifted(nearest_zero(parts[e]), -shift);
    }
    write_quad(quad, THIS_TILE, patch.product, row, column, accumulate);
}
