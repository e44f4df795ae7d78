// Products of int8 planes (planes.cl) on the tensor cores of sm_80 and later, with mma.sync.
//
// Each of eight warps owns 64 × 64 entries of the patch, as 4 × 8 cells of 16 × 8:
//
//     ┌───┬───┬───┬───┐
//     │ 0 │ 1 │ 2 │ 3 │
//     ├───┼───┼───┼───┤
//     │ 4 │ 5 │ 6 │ 7 │
//     └───┴───┴───┴───┘
//
// Sheets arrive by cp.async in a ring of STAGES, each with one left sheet and two right ones.

#include "common.cl"
#include "ptx.cl"
#include "planes.cl"

#define STAGE_BYTES (3 * SHEET_BYTES)

#if STAGES < 2
#error "a step is loaded while another is read"
#endif

INLINE uint quad_row(uint item, uint q) { return item / 128 * 64 + q / 8 * 16 + item % WARP / 4; }

INLINE uint quad_column(uint item, uint q) {
    return item / WARP % 4 * 64 + q % 8 * 8 + item % 4 * 2;
}

// cell += a · bᵀ, where a is 16 × 32 and b is 8 × 32.
INLINE void mma(int cell[4], const uint a[4], const uint b[2]) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." PLANE_TYPES ".s32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(cell[0]), "+r"(cell[1]), "+r"(cell[2]), "+r"(cell[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Past the last step the batch is empty, but still counts.
INLINE void start_loading(uint stages, const Planes *planes, uint step, uint steps) {
    uint to = stages + step % STAGES * STAGE_BYTES;
    if (step < steps) {
        start_copies(to, left_sheet(planes, step), SHEET_BYTES);
        UNROLL for (uint s = 0; s < 2; s++)
            start_copies(to + (1 + s) * SHEET_BYTES, right_sheet(planes, s, step), SHEET_BYTES);
    }
    close_copies();
}

// Loads a warp's operands for stretch k of a stage.
INLINE void load_stretch(uint a[4][4], uint b[4][4], uint sheets, uint k) {
    uint warp = get_local_id(0) / WARP, lane = get_local_id(0) % WARP;
    uint a_at = sheets + chunk_offset(warp / 4 * 64 + lane % 16, 2 * k + lane / 16);
    uint column = SHEET_ROWS + warp % 4 * 64 + lane / 16 * 8 + lane % 8;
    uint b_at = sheets + chunk_offset(column, 2 * k + lane / 8 % 2);
    UNROLL for (uint i = 0; i < 4; i++) {
        load_matrices(a[i], a_at + chunk_offset(16 * i, 0));
        load_matrices(b[i], b_at + chunk_offset(16 * i, 0));
    }
}

INLINE void multiply_stretch(int sums[128], const uint a[4][4], const uint b[4][4]) {
    EACH_QUAD(q) mma(sums + 4 * q, a[q / 8], b[q % 8 / 2] + q % 2 * 2);
}

// Operands are loaded one stretch ahead, across steps too, so that the barrier stalls no mma.
INLINE void sum_planes(int sums[128], const Planes *planes) {
    uint stages = shared_memory(), steps = planes->pairs * planes->sheets;
    for (uint step = 0; step < STAGES; step++) start_loading(stages, planes, step, steps);
    UNROLL for (uint e = 0; e < 128; e++) sums[e] = 0;

    uint a[2][4][4], b[2][4][4];
    AWAIT_COPIES(STAGES - 1);
    load_stretch(a[0], b[0], stages, 0);
    for (uint step = 0; step < steps; step++) {
        load_stretch(a[1], b[1], stages + step % STAGES * STAGE_BYTES, 1);
        multiply_stretch(sums, a[0], b[0]);
        AWAIT_COPIES(STAGES - 2);
        load_stretch(a[0], b[0], stages + (step + 1) % STAGES * STAGE_BYTES, 0);
        start_loading(stages, planes, step + STAGES, steps);
        multiply_stretch(sums, a[1], b[1]);
    }
}
