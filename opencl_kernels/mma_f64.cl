// tile (+)= left · rightᵀ in float64 on the tensor cores of sm_80 and later, from panels of strips
// (strips.cl). These tensor cores round as IEEE's fused multiply-add does, so there is no guard.
//
// A warp owns half of the patch's rows and two right strips. A patch of 128 × 128 has eight warps,
// as below. One of 64 × 64 has four, and spreads a small tile over more of the device.
//
//     ┌───┬───┬───┬───┐
//     │ 0 │ 1 │ 2 │ 3 │
//     ├───┼───┼───┼───┤
//     │ 4 │ 5 │ 6 │ 7 │
//     └───┴───┴───┴───┘
//
// STEP_DEPTH lines of each strip at a time arrive by cp.async in a ring of STAGES. A
// line is eight chunks of two rows. Chunk c of line l is kept at c ^ (l % 4), to spread the banks.
//
// An mma may number its rows in any order, so long as the sums are stored to match. Lane 4g + t
// reads chunk g / 2 + 4 · (g % 2) of line t. On the left, its two rows serve as the mma's rows g
// and g + 8. On the right, they serve as column g of two mmas, one for even columns and one for
// odd. The lane's sums are then pairs of neighbouring columns, at 2t and 2t + 8.

#include "common.cl"
#include "ptx.cl"
#include "strips.cl"

// After this many terms the sums are added to the tile and start again from zero.
#define RUN_DEPTH 512

#define MMA_DEPTH 4
#define LINE_BYTES (STRIP * 8)
#define STEP_DEPTH (STEP_BYTES / 8)
#define PIECE_BYTES (STEP_DEPTH * LINE_BYTES)
#define OPERAND_BYTES (PATCH_ROWS / STRIP * PIECE_BYTES)
#define STAGE_BYTES (2 * OPERAND_BYTES)
#define LEFT_STRIPS (PATCH_ROWS / STRIP / 2)
#define RIGHT_STRIPS 2
#define WARPS_ACROSS (PATCH_COLUMNS / STRIP / RIGHT_STRIPS)

#define WIDTH 2
#define ITEM_ROWS (2 * LEFT_STRIPS)
#define ITEM_VECTORS (2 * RIGHT_STRIPS)
#define ROW_OFFSET(i) ((i) / 2 * STRIP + (i) % 2)
#define COLUMN_OFFSET(j) (8 * (j))

#include "tile.cl"

#if PATCH_ROWS != PATCH_COLUMNS || PATCH_ROWS / STRIP != GROUP_SIZE / WARP
#error "each warp copies one strip of each operand"
#endif

INLINE uint chunk_offset(uint line, uint chunk) {
    return line * LINE_BYTES + (chunk ^ (line % 4)) * 16;
}

// Starts this warp's two pieces of a step. Steps past the last load it again, to spare a branch.
INLINE void start_loading(uint stages, __global const real *left, __global const real *right,
                          uint step, uint steps) {
    uint warp = get_local_id(0) / WARP, lane = get_local_id(0) % WARP;
    uint to = stages + step % STAGES * STAGE_BYTES + warp * PIECE_BYTES;
    uint from = min(step, steps - 1) * STEP_DEPTH * STRIP + 2 * lane;
    to += chunk_offset(lane / 8, lane % 8);
    UNROLL for (uint line = 0; line < STEP_DEPTH; line += WARP / 8) {
        start_copy(to + line * LINE_BYTES, left + from + line * STRIP);
        start_copy(to + line * LINE_BYTES + OPERAND_BYTES, right + from + line * STRIP);
    }
    close_copies();
}

INLINE void load_chunk(double to[2], uint address) {
    asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];"
                 : "=d"(to[0]), "=d"(to[1]) : "r"(address) : "memory");
}

INLINE void load_chunks(double a[LEFT_STRIPS][2], double b[RIGHT_STRIPS][2], uint left,
                        uint right) {
    UNROLL for (uint i = 0; i < LEFT_STRIPS; i++) load_chunk(a[i], left + i * PIECE_BYTES);
    UNROLL for (uint j = 0; j < RIGHT_STRIPS; j++) load_chunk(b[j], right + j * PIECE_BYTES);
}

// cell += a · bᵀ, where a is 16 × 4 and b is 8 × 4. Before sm_90 that takes two instructions.
INLINE void mma(double cell[4], const double a[2], double b) {
#if CAPABILITY >= 90
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(cell[0]), "+d"(cell[1]), "+d"(cell[2]), "+d"(cell[3])
                 : "d"(a[0]), "d"(a[1]), "d"(b));
#else
    UNROLL for (uint h = 0; h < 2; h++)
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64"
                     " {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+d"(cell[2 * h]), "+d"(cell[2 * h + 1]) : "d"(a[h]), "d"(b));
#endif
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const real *restrict left, __global const real *restrict right,
              PRODUCT_ARGUMENTS) {
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;
    uint warp = get_local_id(0) / WARP, lane = get_local_id(0) % WARP;
    uint left_strip = warp / WARPS_ACROSS * LEFT_STRIPS;
    uint right_strip = warp % WARPS_ACROSS * RIGHT_STRIPS;
    uint g = lane / 4, t = lane % 4, chunk = g / 2 + 4 * (g % 2);
    uint stages = shared_memory(), steps = ceil_div(depth, STEP_DEPTH);

    left = find_row(left, patch.left_block, rows, depth, patch.row + warp * STRIP);
    right = find_row(right, patch.right_block, columns, depth, patch.column + warp * STRIP);
    for (uint step = 0; step < STAGES - 1; step++) start_loading(stages, left, right, step, steps);
    AWAIT_COPIES(STAGES - 2);

    uint a_at = stages + left_strip * PIECE_BYTES + chunk_offset(t, chunk);
    uint b_at = stages + OPERAND_BYTES + right_strip * PIECE_BYTES + chunk_offset(t, chunk);

    for (uint start = 0; start < steps; start += RUN_DEPTH / STEP_DEPTH) {
        double cells[LEFT_STRIPS][RIGHT_STRIPS][2][4] = {{{{0}}}};

        // Chunks are loaded one turn ahead, across steps too, so that the barrier stalls no mma.
        double a[2][LEFT_STRIPS][2], b[2][RIGHT_STRIPS][2];
        uint ahead = start % STAGES * STAGE_BYTES;
        load_chunks(a[0], b[0], a_at + ahead, b_at + ahead);

        for (uint step = start; step < min(start + RUN_DEPTH / STEP_DEPTH, steps); step++)
            UNROLL for (uint turn = 0; turn < STEP_DEPTH / MMA_DEPTH; turn++) {
                uint now = turn % 2, next_line = (turn + 1) * MMA_DEPTH;
                if (next_line == STEP_DEPTH) AWAIT_COPIES(STAGES - 2);
                ahead = (step + next_line / STEP_DEPTH) % STAGES * STAGE_BYTES;
                ahead += next_line % STEP_DEPTH * LINE_BYTES;
                load_chunks(a[1 - now], b[1 - now], a_at + ahead, b_at + ahead);
                if (turn == 0) start_loading(stages, left, right, step + STAGES - 1, steps);

                UNROLL for (uint i = 0; i < LEFT_STRIPS; i++)
                    UNROLL for (uint j = 0; j < RIGHT_STRIPS; j++)
                        UNROLL for (uint odd = 0; odd < 2; odd++)
                            mma(cells[i][j][odd], a[now][i], b[now][j][odd]);
            }

        vector sums[ITEM_ROWS][ITEM_VECTORS];
        EACH_SUM(i, j) {
            uint e = 2 * (i % 2) + j % 2;
            sums[i][j] = (vector)(cells[i / 2][j / 2][0][e], cells[i / 2][j / 2][1][e]);
        }
        uint row = patch.row + left_strip * STRIP + 2 * chunk;
        uint column = patch.column + right_strip * STRIP + 2 * t;
        write_sums(sums, THIS_TILE, patch.product, row, column, accumulate || start > 0);
    }
    AWAIT_COPIES(0);
}
