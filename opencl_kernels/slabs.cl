// The panel format of the 16-bit tensor-core kernels, and the kernel that writes it.
//
// An entry is scaled by a power of two and cut into SLICES 16-bit numbers, each the rounding of
// what the earlier ones left over:
//
//     SLICES = 3   bfloat16   exact                      one `shift`, chosen by the host
//     SLICES = 2   float16    22 bits                    a shift for each row (scales.cl)
//     SLICES = 1   either     for entries of that type   one `shift`, chosen by the host
//
// A *slab* is the LAYERS sheets (sheets.cl) that one step of a kernel reads: the slices of 32
// entries of each row or, with one slice, 64 entries. From byte `start` of its buffer, a panel is
//
//     scales, if SLICES = 2;  then  slabs[shelf][l / SLAB_DEPTH][layer]

#include "upload.cl"
#include "sheets.cl"

#define CHUNK_DEPTH 8
#define SHEET_DEPTH (ROW_CHUNKS * CHUNK_DEPTH)
#define LAYERS (SLICES == 1 ? 2 : SLICES)
#define SLAB_DEPTH (SHEET_DEPTH * LAYERS / SLICES)
#define SLAB_BYTES (LAYERS * SHEET_BYTES)

// `shift` is the sum of the two panels' shifts.
#define SLAB_ARGUMENTS                                                            \
    __global const char *restrict left, __global const char *restrict right,      \
    PRODUCT_ARGUMENTS, ulong left_start, ulong right_start, int shift

#if SLICES == 1
#define EACH_LAYER_PAIR(p, q) UNROLL for (int p = 0, q = 0; p < LAYERS; p++, q++)
#else
// Slice products whose indices sum to SLICES or more are below the rounding error, and left out.
// Tensor cores truncate as they add, so the others come smallest first.
#define EACH_LAYER_PAIR(p, q)                                \
    UNROLL for (int order = SLICES - 1; order >= 0; order--) \
    UNROLL for (int p = 0, q = order; p < SLICES; p++, q--) if (q >= 0)
#endif

// For the same reason they sum only one slab, and ordinary rounded adds sum the slabs. After this
// many, those sums are added to the tile and start again from zero.
#define RUN_SLABS 256

#if BFLOAT16
#define SLICE_TYPES "bf16.bf16"
#else
#define SLICE_TYPES "f16.f16"
#endif

#if SLICES == 2
#define SURVEYS
#include "scales.cl"
#define PRODUCT_SHIFT(patch, row, column)                                    \
    (find_scale(left + left_start, patch.left_block, rows, row)->shift +     \
     find_scale(right + right_start, patch.right_block, columns, column)->shift)
#else
#define scales_bytes(count, rows) 0
#define PRODUCT_SHIFT(patch, row, column) shift
#endif

// The byte of a panel at which the slabs of a row begin.
INLINE ulong find_slabs(uint count, uint block, uint rows, uint depth, uint row) {
    ulong slabs = find_shelf(block, rows, row) * ceil_div(depth, SLAB_DEPTH);
    return scales_bytes(count, rows) + slabs * SLAB_BYTES;
}

#define LEFT_SLABS(patch) \
    (left + left_start + find_slabs(left_count, patch.left_block, rows, depth, patch.row))
#define RIGHT_SLABS(patch, shelf)                                                \
    (right + right_start + find_slabs(right_count, patch.right_block, columns, depth, \
                                      patch.column + (shelf) * SHEET_ROWS))

// Rounds two floats to a pair of 16-bit numbers, and leaves in them what the rounding lost.
INLINE uint take_slice(float two[2]) {
#if BFLOAT16
    uint pair = to_bfloat16_pair(two[0], two[1]);
    float2 taken = (float2)(as_float(pair << 16), as_float(pair & 0xffff0000u));
#else
    uint pair = to_float16_pair(two[0], two[1]);
    float2 taken = from_float16_pair(pair);
#endif
    two[0] -= taken.x;
    two[1] -= taken.y;
    return pair;
}

__kernel void prepare(UPLOAD_ARGUMENTS, __global char *restrict panel, ulong start, int shift) {
    Chunk chunk = find_chunk(rows, ceil_div(depth, SLAB_DEPTH) * (SLAB_DEPTH / SHEET_DEPTH));
    panel += start;
#if SLICES == 2
    shift = find_scale(panel, chunk.block, rows, chunk.row)->shift;
#endif
    float rest[CHUNK_DEPTH];
    READ_RUN(rest, chunk.block, chunk.row, chunk.number * CHUNK_DEPTH, 0, 1);
    UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++) rest[e] = shifted(rest[e], shift);

    panel += find_slabs(count, chunk.block, rows, depth, chunk.row);
    panel += chunk.sheet * (SLICES * SHEET_BYTES) + chunk.offset;
    UNROLL for (uint slice = 0; slice < SLICES; slice++)
        *(__global uint4 *)(panel + slice * SHEET_BYTES) = (uint4)(
            take_slice(rest), take_slice(rest + 2), take_slice(rest + 4), take_slice(rest + 6));
}

// Scales back a multiply kernel's sums, the first of which lies at (row, column).
#define UNSHIFT(sums, patch, row, column)                                                      \
    EACH_SUM(i, j) {                                                                           \
        Lanes sum = {sums[i][j]};                                                              \
        uint r = row + ROW_OFFSET(i), c = column + COLUMN_OFFSET(j);                           \
        EACH_LANE(e) sum.lane[e] = shifted(sum.lane[e], -PRODUCT_SHIFT(patch, r, c + e));      \
        sums[i][j] = sum.whole;                                                                \
    }
