// The device's guard, for kernels that scale by rows. It follows a file that defines `sum_planes`
// (planes.cl).
//
// Those kernels err by a small multiple of the norms of a row and a column, so they keep the
// contract if (|A||B|)(i, j) is not far below that. A row's *witness* is some of its magnitudes,
// rounded down to bytes. One int8 product of witnesses bounds every entry of |A||B| from below.
//
// Take a row a and a column b of depth d, and call |a|·|b| / ‖a‖‖b‖ their *overlap*. It is 0.64 for
// Gaussian data, and 0.32 if half the entries are zero. Besides errors relative to each term,
//
//                 an entry is off by    so a sum is off by
//     *-i8x15     2^-58.3 · ‖a‖         √d / 40 · eps · ‖a‖‖b‖
//     *-f16x3     2^-39 · ‖a‖           √d / 2^15 · eps · ‖a‖‖b‖
//
// and the contract allows (d + 8) · S, where S = eps · |a|·|b|. A witness holds
// min(127, ⌊64 · √d · |x| / ‖a‖⌋). Rounding down and leaving out terms only lower a sum of
// magnitudes, so if two witnesses have the product U, the overlap is at least U / (4096 · d). A
// pair passes if every U is above 127², and for float64 also at least 32 · d. Then:
//
// - The overlap is at least 3.9 / d, and for float64 1/128. So the error is under d/7 · S for
//   float64, and d/900 · S for float32. Rebuilding adds one S, and the float16 slices four.
// - On random data errors cancel: to 1.3 · S for float64 at the least overlap, and under 0.1 · S
//   for float32, as root mean squares.
// - U takes at least two terms, so a row or column of the identity is refused.
// - Residues are exact for whole numbers whose sums are under 2^53. For float32, see `multiply`.
// - A row with inf or NaN is refused, and a row of zeros passes.
//
// The guard errs only towards refusing: below about 40 terms, or where the witness misses a few
// columns that outweigh the rest.
//
// A panel has its scales from byte `start`, and a plane of witnesses, `width` deep, from `witness`.

#include "scales.cl"

__kernel void prepare(UPLOAD_ARGUMENTS, __global char *restrict panel, ulong start, ulong witness,
                      uint width) {
    uint sheets = plane_sheets(width), taken = sheets * ROW_CHUNKS;
    Chunk chunk = find_chunk(rows, sheets);
    Scale scale = *find_scale(panel + start, chunk.block, rows, chunk.row);
    // Chunks are taken evenly from all along the row, and none twice.
    uint l = chunk.number * max(ceil_div(depth, CHUNK_DEPTH), taken) / taken * CHUNK_DEPTH;
    real run[CHUNK_DEPTH];
    READ_RUN(run, chunk.block, chunk.row, l, 0, 1);

    uint bytes[CHUNK_DEPTH];
    UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++)
        bytes[e] = fmin(fabs((float)shifted(run[e], scale.shift)) * scale.gain, 127.0f);
    write_chunk(panel + witness, chunk, sheets, 1, 0, bytes);
}

// Refuses the pair of panels unless every product of witnesses reaches `least`. It does so by
// writing `stamp` as the verdict, and counts its refusals in the word after the last verdict.
__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const char *restrict left, __global const char *restrict right,
              PRODUCT_ARGUMENTS, ulong left_start, ulong right_start, ulong left_witness,
              ulong right_witness, uint width, float least) {
    Patch patch = THIS_PATCH;
    if (BELOW_DIAGONAL(patch)) return;
    Planes planes = find_planes(patch, left + left_witness, right + right_witness, rows, columns,
                                plane_sheets(width), 1, 1);
    int sums[128];
    sum_planes(sums, &planes);

    uint item = get_local_id(0);
    bool passes = true;
    EACH_QUAD(q) UNROLL for (uint e = 0; e < 4; e++) {
        uint row = patch.row + quad_row(item, q) + e / 2 * 8;
        uint column = patch.column + quad_column(item, q) + e % 2;
        Scale a = *find_scale(left + left_start, patch.left_block, rows, row);
        Scale b = *find_scale(right + right_start, patch.right_block, columns, column);
        float sum = sums[4 * q + e];
        // A row of zeros needs nothing, unless it meets one that is refused: 0 · inf is NaN.
        passes &= sum >= least * a.need * b.need;
#if REAL_BYTES == 4
        // Two second slices are not multiplied, so whole numbers must be past promising exact.
        passes &= !(sum * a.unit * b.unit < 0x1.01p23f);
#endif
    }
    if (!passes && VERDICT != stamp && atomic_xchg(&VERDICT, stamp) != stamp)
        atomic_inc(verdicts + VERDICTS);
}
