// tile (+)= left · rightᵀ in float32 on the tensor cores of sm_80 and later, from panels of slabs
// (slabs.cl). It does the arithmetic of wgmma.cl with mma.sync.
//
// Eight warps share a patch of one slab by one slab. Each owns 64 × 32 entries, as 4 × 4 cells of
// 16 × 8, the shape of one mma:
//
//     ┌───┬───┬───┬───┐
//     │ 0 │ 1 │ 2 │ 3 │
//     ├───┼───┼───┼───┤
//     │ 4 │ 5 │ 6 │ 7 │
//     └───┴───┴───┴───┘
//
// Slabs arrive by cp.async in a ring of STAGES in shared memory. Where there is room for only one,
// loading and multiplying take turns.

#include "common.cl"
#include "ptx.cl"
#include "slabs.cl"

#define STAGE_BYTES (2 * SLAB_BYTES)
#define CELLS 4

#define WIDTH 2
#define ITEM_ROWS (2 * CELLS)
#define ITEM_VECTORS CELLS
#define ROW_OFFSET(i) (8 * (i))
#define COLUMN_OFFSET(j) (8 * (j))

#include "tile.cl"

// part += a · bᵀ, where a is 16 × 16 and b is 8 × 16.
INLINE void mma(float part[4], const uint a[4], const uint b[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." SLICE_TYPES ".f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(part[0]), "+f"(part[1]), "+f"(part[2]), "+f"(part[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Starts this item's share of a step. Past the last step the batch is empty, but still counts.
INLINE void start_loading(uint stages, __global const char *left, __global const char *right,
                          uint step, uint steps) {
    uint to = stages + step % STAGES * STAGE_BYTES;
    if (step < steps) {
        start_copies(to, left + (ulong)step * SLAB_BYTES, SLAB_BYTES);
        start_copies(to + SLAB_BYTES, right + (ulong)step * SLAB_BYTES, SLAB_BYTES);
    }
    close_copies();
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(SLAB_ARGUMENTS) {
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;
    uint warp = get_local_id(0) / WARP, lane = get_local_id(0) % WARP;
    uint warp_row = warp / 4 * 16 * CELLS, warp_column = warp % 4 * 8 * CELLS;
    uint stages = shared_memory(), steps = ceil_div(depth, SLAB_DEPTH);

    __global const char *lefts = LEFT_SLABS(patch), *rights = RIGHT_SLABS(patch, 0);
    for (uint step = 0; step + 1 < STAGES; step++)
        start_loading(stages, lefts, rights, step, steps);

    for (uint start = 0; start < steps; start += RUN_SLABS) {
        vector sums[ITEM_ROWS][ITEM_VECTORS];
        clear(sums);

        for (uint step = start; step < min(start + RUN_SLABS, steps); step++) {
            uint slabs = stages + step % STAGES * STAGE_BYTES;
#if STAGES == 1
            barrier(CLK_LOCAL_MEM_FENCE);
            start_loading(stages, lefts, rights, step, steps);
            AWAIT_COPIES(0);
#else
            AWAIT_COPIES(STAGES - 2);
#endif

            uint b[CELLS][LAYERS][4];
            UNROLL for (uint j = 0; j < CELLS; j++) {
                uint column = warp_column + 8 * j + lane % 8;
                uint at = slabs + SLAB_BYTES + chunk_offset(column, lane / 8);
                UNROLL for (uint q = 0; q < LAYERS; q++)
                    load_matrices(b[j][q], at + q * SHEET_BYTES);
            }

            UNROLL for (uint i = 0; i < CELLS; i++) {
                uint a[LAYERS][STRETCHES][4], row = warp_row + 16 * i + lane % 16;
                UNROLL for (uint p = 0; p < LAYERS; p++)
                    UNROLL for (uint k = 0; k < STRETCHES; k++) {
                        uint at = slabs + chunk_offset(row, 2 * k + lane / 16);
                        load_matrices(a[p][k], at + p * SHEET_BYTES);
                    }

                float part[CELLS][4] = {{0}};
                EACH_LAYER_PAIR(p, q)
                    UNROLL for (uint k = 0; k < STRETCHES; k++)
                        UNROLL for (uint j = 0; j < CELLS; j++)
                            mma(part[j], a[p][k], b[j][q] + 2 * k);

                // Refill the stage of the step before, once the tensor cores have work to hide it.
                if (STAGES > 1 && i == 0)
                    start_loading(stages, lefts, rights, step + STAGES - 1, steps);

                UNROLL for (uint j = 0; j < CELLS; j++) {
                    sums[2 * i][j] += (vector)(part[j][0], part[j][1]);
                    sums[2 * i + 1][j] += (vector)(part[j][2], part[j][3]);
                }
            }
        }

        uint row = patch.row + warp_row + lane / 4;
        uint column = patch.column + warp_column + lane % 4 * WIDTH;
        UNSHIFT(sums, patch, row, column);
        write_sums(sums, THIS_TILE, patch.product, row, column, accumulate || start > 0);
    }
}
