// Plain OpenCL C for what the tensor cores do, so that any device can run the rest of their kernels:
// the formats, the scaling, the guard and the rebuilding. Each section replaces the file it names.

//// ptx.cl

INLINE uint to_bfloat16_pair(float first, float second) {
    uint2 bits = as_uint2((float2)(first, second));
    bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return bits.x | bits.y << 16;
}

INLINE uint to_float16_pair(float first, float second) {
    uint pair;
    vstore_half2_rte((float2)(first, second), 0, (half *)&pair);
    return pair;
}

INLINE float2 from_float16_pair(uint pair) { return vload_half2(0, (const half *)&pair); }

//// mma_i8.cl

#include "common.cl"
#include "planes.cl"

INLINE uint quad_row(uint item, uint q) { return item / 32 * 16 + item % 32 / 4; }

INLINE uint quad_column(uint item, uint q) { return 8 * q + item % 4 * 2; }

#if SIGNED_PLANES
#define CHUNK(at) convert_int16(*(__global const char16 *)(at))
#else
#define CHUNK(at) convert_int16(*(__global const uchar16 *)(at))
#endif

void sum_planes(int sums[128], const Planes *planes) {
    for (uint e = 0; e < 128; e++) {
        uint row = quad_row(get_local_id(0), e / 4) + e / 2 % 2 * 8;
        uint column = quad_column(get_local_id(0), e / 4) + e % 2;
        int16 sum = 0;
        for (uint sheet = 0; sheet < planes->pairs * planes->sheets; sheet++) {
            __global const char *a = left_sheet(planes, sheet);
            __global const char *b = right_sheet(planes, column / SHEET_ROWS, sheet);
            UNROLL for (uint c = 0; c < ROW_CHUNKS; c++)
                sum += CHUNK(a + chunk_offset(row, c)) * CHUNK(b + chunk_offset(column % SHEET_ROWS, c));
        }
        uint8 eight = as_uint8(sum.lo) + as_uint8(sum.hi);
        uint4 four = eight.lo + eight.hi;
        sums[e] = four.x + four.y + four.z + four.w;
    }
}

//// mma.cl

#include "common.cl"
#include "ptx.cl"
#include "slabs.cl"

#define WIDTH 2
#define ITEM_ROWS 1
#define ITEM_VECTORS 1
#define ROW_OFFSET(i) 0
#define COLUMN_OFFSET(j) 0

#include "tile.cl"

#if BFLOAT16
#define CHUNK(at) as_float8(convert_uint8(*(__global const ushort8 *)(at)) << 16)
#else
#define CHUNK(at) vload_half8(0, (__global const half *)(at))
#endif

float slab_product(__global const char *a, __global const char *b, uint row, uint column) {
    float8 sum = 0;
    EACH_LAYER_PAIR(p, q) for (uint c = 0; c < ROW_CHUNKS; c++)
        sum += CHUNK(a + p * SHEET_BYTES + chunk_offset(row % SHEET_ROWS, c)) *
               CHUNK(b + q * SHEET_BYTES + chunk_offset(column % SHEET_ROWS, c));
    float4 four = sum.lo + sum.hi;
    return four.x + four.y + four.z + four.w;
}

__kernel void multiply(SLAB_ARGUMENTS) {
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;
    __global const char *a = LEFT_SLABS(patch), *b = RIGHT_SLABS(patch, 0);
    uint row = patch.row + get_local_id(0) / 2, first = patch.column + get_local_id(0) % 2 * 64;
    for (uint column = first; row < rows && column < min(first + 64, columns); column += 2) {
        vector sums[1][1] = {{0}};
        for (uint at = 0; at < ceil_div(depth, SLAB_DEPTH) * SLAB_BYTES; at += SLAB_BYTES)
            sums[0][0] += (vector)(slab_product(a + at, b + at, row, column),
                                   slab_product(a + at, b + at, row, column + 1));
        UNSHIFT(sums, patch, row, column);
        write_sums(sums, THIS_TILE, patch.product, row, column, accumulate);
    }
}

//// mma_f64.cl

#define GROUP_ROWS (PATCH_ROWS / ITEM_ROWS)
#define GROUP_COLUMNS 8
#define ITEM_ROWS 4
#define ITEM_COLUMNS (PATCH_COLUMNS / GROUP_COLUMNS)
#define WIDTH 4
#define DEPTH_STEP 1
#define LOCAL_MEMORY 0

#include "portable.cl"
