// The panel format of the float32 tensor-core kernels, and the kernels that write it.
//
// An entry is scaled by a power of two and cut into SLICES 16-bit numbers, each the rounding of
// what the earlier ones left over:
//
//     SLICES = 3   bfloat16   exact      one `shift` for the panel, chosen by the host
//     SLICES = 2   float16    22 bits    a shift for each row, from its largest magnitude
//
// A block is padded with zeros to slabs of SLAB_ROWS × SLAB_DEPTH. A slab is stored as the very
// image that the tensor cores read from shared memory, so one linear copy loads it. A slice's row
// is four chunks of 16 bytes, permuted by PTX's 64-byte swizzle to spread them over the banks:
//
//     panel[block][row / SLAB_ROWS][l / SLAB_DEPTH][slice][row % SLAB_ROWS][chunk ^ (row / 2 % 4)]
//
// With float16, the largest magnitudes of the padded rows of every block follow the last slab.

#include "upload.cl"

#define CHUNK_DEPTH 8
#define ROW_CHUNKS (SLAB_DEPTH / CHUNK_DEPTH)
#define SLICE_CHUNKS (SLAB_ROWS * ROW_CHUNKS)
#define SLICE_BYTES (SLICE_CHUNKS * 16)
#define SLAB_BYTES (SLICES * SLICE_BYTES)

// One tensor-core instruction takes a stretch of two chunks of depth.
#define STRETCHES (ROW_CHUNKS / 2)

// Slice products whose indices sum to SLICES or more are below the rounding error, and left out.
// Tensor cores truncate as they add, so the others come smallest first.
#define EACH_SLICE_PAIR(p, q)                                 \
    UNROLL for (int order = SLICES - 1; order >= 0; order--) \
    UNROLL for (int p = 0, q = order; p < SLICES; p++, q--) if (q >= 0)

// For the same reason they sum only one slab, and ordinary rounded adds sum the slabs. After this
// many, those sums are added to the tile and start again from zero.
#define RUN_SLABS 256

INLINE uint chunk_offset(uint row, uint chunk) {
    return (row * ROW_CHUNKS + (chunk ^ (row / 2 % 4))) * 16;
}

// The byte at which the slabs of a row begin. Rows past the end alias those of the last slabs.
INLINE ulong find_slabs(uint block, uint rows, uint depth, uint row) {
    uint down = ceil_div(rows, SLAB_ROWS);
    ulong shelf = (ulong)block * down + min(row / SLAB_ROWS, down - 1);
    return shelf * ceil_div(depth, SLAB_DEPTH) * SLAB_BYTES;
}

// x · 2^exponent, in two factors because 2^exponent itself may lie outside float32.
INLINE float shifted(float x, int exponent) {
    int first = max(exponent / 2, -126), second = max(exponent - exponent / 2, -126);
    return x * as_float((first + 127) << 23) * as_float((second + 127) << 23);
}

// Rounds two floats to a pair of 16-bit numbers, and leaves in them what the rounding lost.
INLINE uint take_slice(float two[2]) {
    uint pair;
#if SLICES == 3
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(two[1]), "f"(two[0]));
    float low = as_float(pair << 16), high = as_float(pair & 0xffff0000u);
#else
    float low, high;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(two[1]), "f"(two[0]));
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high) : "r"(pair));
#endif
    two[0] -= low;
    two[1] -= high;
    return pair;
}

// The chunk that a work-item reads when a row's depth is dealt out in pieces of `piece_depth`.
// A warp covers 8 rows × SLAB_DEPTH, which is whole memory sectors whichever way the block lies.
typedef struct {
    uint block, row, l;
} Chunk;

INLINE Chunk find_chunk(uint rows, uint depth, uint piece_depth) {
    uint piece = get_global_id(0) / SLICE_CHUNKS, within = get_global_id(0) % SLICE_CHUNKS;
    uint down = ceil_div(rows, SLAB_ROWS), along = ceil_div(depth, piece_depth);
    Chunk chunk;
    chunk.block = piece / along / down;
    chunk.row = piece / along % down * SLAB_ROWS + within / ROW_CHUNKS;
    chunk.l = piece % along * piece_depth + within % ROW_CHUNKS * CHUNK_DEPTH;
    return chunk;
}

#if SLICES == 2

// The byte at which a row's largest magnitude is kept. Rows past the end alias the last.
INLINE ulong find_maximum(uint count, uint block, uint rows, uint depth, uint row) {
    uint padded_rows = ceil_div(rows, SLAB_ROWS) * SLAB_ROWS;
    ulong index = (ulong)block * padded_rows + min(row, rows - 1);
    return find_slabs(count, rows, depth, 0) + index * sizeof(float);
}

// The shift that brings a row's largest magnitude to just under 2^15.
INLINE int row_shift(__global const char *panel, uint count, uint block, uint rows, uint depth,
                     uint row) {
    uint bits = *(__global const uint *)(panel + find_maximum(count, block, rows, depth, row));
    return 14 + 127 - (int)(bits >> 23);
}

// Runs first, with one work-item for each padded row.
__kernel void clear_maxima(UPLOAD_ARGUMENTS, __global char *restrict panel) {
    ((__global uint *)(panel + find_slabs(count, rows, depth, 0)))[get_global_id(0)] = 0;
}

// Runs before `prepare`, on maxima that are zero. Magnitudes order as their bits do.
__kernel void find_maxima(UPLOAD_ARGUMENTS, __global char *restrict panel) {
    Chunk chunk = find_chunk(rows, depth, SCAN_DEPTH);
    float largest = 0;
    for (uint l = chunk.l; l < min(chunk.l + SCAN_DEPTH, depth); l += SLAB_DEPTH)
        UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++)
            largest = fmax(largest, fabs(UPLOADED(chunk.block, chunk.row, l + e)));
    if (chunk.row < rows) {
        ulong at = find_maximum(count, chunk.block, rows, depth, chunk.row);
        atomic_max((__global uint *)(panel + at), as_uint(largest));
    }
}

// The shift to undo in entry (row, column) of a multiply kernel's tile.
#define PRODUCT_SHIFT(patch, row, column)                                  \
    (row_shift(left, left_count, patch.left_block, rows, depth, row) +     \
     row_shift(right, right_count, patch.right_block, columns, depth, column))

#else

#define PRODUCT_SHIFT(patch, row, column) shift

#endif

__kernel void prepare(UPLOAD_ARGUMENTS, __global char *restrict panel, int shift) {
    Chunk chunk = find_chunk(rows, depth, SLAB_DEPTH);
#if SLICES == 2
    shift = row_shift(panel, count, chunk.block, rows, depth, chunk.row);
#endif
    float rest[CHUNK_DEPTH];
    UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++)
        rest[e] = shifted(UPLOADED(chunk.block, chunk.row, chunk.l + e), shift);

    panel += get_global_id(0) / SLICE_CHUNKS * SLAB_BYTES;
    panel += chunk_offset(chunk.row % SLAB_ROWS, chunk.l % SLAB_DEPTH / CHUNK_DEPTH);
    UNROLL for (uint slice = 0; slice < SLICES; slice++)
        *(__global uint4 *)(panel + slice * SLICE_BYTES) = (uint4)(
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
