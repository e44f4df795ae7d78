// tile (+)= left · rightᵀ in plain OpenCL C 1.2, for floats and integers on any device.
//
// Panels are strips (strips.cl). A work-group of GROUP_ROWS × GROUP_COLUMNS items computes one
// patch of the tile. An item keeps ITEM_ROWS × ITEM_COLUMNS sums in registers, in vectors of WIDTH
// that interleave with those of its neighbours:
//
//              ◄───────── PATCH_COLUMNS ─────────►
//              ┌───┬───┬───┬───┬───┬───┬───┬───┐
//              │ 0 │ 1 │ 2 │ 3 │ 0 │ 1 │ 2 │ 3 │    Eight items in a 2 × 4 group. Each
//              │ 4 │ 5 │ 6 │ 7 │ 4 │ 5 │ 6 │ 7 │    cell is ROW_RUN × WIDTH entries.
//   PATCH_ROWS │ 0 │ 1 │ 2 │ 3 │ 0 │ 1 │ 2 │ 3 │
//              │ 4 │ 5 │ 6 │ 7 │ 4 │ 5 │ 6 │ 7 │
//              └───┴───┴───┴───┴───┴───┴───┴───┘
//
// With LOCAL_MEMORY (GPUs) the group passes DEPTH_STEP lines at a time through two local buffers,
// filling one while it multiplies from the other. Without (CPUs), items read the panels directly.

#include "common.cl"
#include "strips.cl"

// Rounding error grows with the length of a running sum, so after this many terms the sums are
// added to the tile and start again from zero.
#define RUN_DEPTH 128

#define ITEM_VECTORS (ITEM_COLUMNS / WIDTH)
#define ROW_RUN (LOCAL_MEMORY ? WIDTH : ITEM_ROWS)
#define ROW_OFFSET(i) ((i) / ROW_RUN * ROW_RUN * GROUP_ROWS + (i) % ROW_RUN)
#define COLUMN_OFFSET(j) ((j) * WIDTH * GROUP_COLUMNS)

#include "tile.cl"

#if LOCAL_MEMORY

// A line of a patch's operand is this many vectors, and each item copies this many of every step.
#define LEFT_LINE (PATCH_ROWS / WIDTH)
#define RIGHT_LINE (PATCH_COLUMNS / WIDTH)
#define LEFT_SHARE (DEPTH_STEP * LEFT_LINE / GROUP_SIZE)
#define RIGHT_SHARE (DEPTH_STEP * RIGHT_LINE / GROUP_SIZE)

typedef struct {
    vector left[DEPTH_STEP * LEFT_LINE], right[DEPTH_STEP * RIGHT_LINE];
} Step;

typedef struct {
    vector left[LEFT_SHARE], right[RIGHT_SHARE];
} Share;

INLINE void fetch(Share *share, __global const real *left, __global const real *right, uint l) {
    left += l * STRIP;
    right += l * STRIP;
    UNROLL for (uint s = 0; s < LEFT_SHARE; s++)
        share->left[s] = *(__global const vector *)(left + s * (GROUP_SIZE / LEFT_LINE) * STRIP);
    UNROLL for (uint s = 0; s < RIGHT_SHARE; s++)
        share->right[s] = *(__global const vector *)(right + s * (GROUP_SIZE / RIGHT_LINE) * STRIP);
}

INLINE void publish(const Share *share, __local Step *step, uint item) {
    UNROLL for (uint s = 0; s < LEFT_SHARE; s++)
        step->left[s * GROUP_SIZE + item] = share->left[s];
    UNROLL for (uint s = 0; s < RIGHT_SHARE; s++)
        step->right[s * GROUP_SIZE + item] = share->right[s];
}

INLINE void multiply_step(vector sums[ITEM_ROWS][ITEM_VECTORS], __local const Step *step, uint y,
                          uint x) {
    UNROLL for (uint l = 0; l < DEPTH_STEP; l++) {
        Lanes a[ITEM_ROWS / WIDTH];
        vector b[ITEM_VECTORS];
        UNROLL for (uint i = 0; i < ITEM_ROWS / WIDTH; i++)
            a[i].whole = (step->left + y)[l * LEFT_LINE + i * GROUP_ROWS];
        UNROLL for (uint j = 0; j < ITEM_VECTORS; j++)
            b[j] = (step->right + x)[l * RIGHT_LINE + j * GROUP_COLUMNS];
        EACH_SUM(i, j) sums[i][j] += a[i / WIDTH].lane[i % WIDTH] * b[j];
    }
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const real *restrict left, __global const real *restrict right,
              PRODUCT_ARGUMENTS) {
    __local Step steps[2];
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;

    uint item = get_local_id(0), y = item / GROUP_COLUMNS, x = item % GROUP_COLUMNS;
    uint left_row = patch.row + item % LEFT_LINE * WIDTH;
    uint right_row = patch.column + item % RIGHT_LINE * WIDTH;
    __global const real *a =
        find_row(left, patch.left_block, rows, depth, left_row) + item / LEFT_LINE * STRIP;
    __global const real *b =
        find_row(right, patch.right_block, columns, depth, right_row) + item / RIGHT_LINE * STRIP;

    // Each fetch stands before a barrier, which keeps the compiler from delaying it until it is
    // needed. Steps past the last fetch that again, to spare a branch.
    uint last = padded_depth(depth) - DEPTH_STEP;
    Share share;
    fetch(&share, a, b, 0);
    publish(&share, steps, item);
    fetch(&share, a, b, min((uint)DEPTH_STEP, last));
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint start = 0; start < depth; start += RUN_DEPTH) {
        vector sums[ITEM_ROWS][ITEM_VECTORS];
        clear(sums);
        for (uint l = start; l < min(start + RUN_DEPTH, depth); l += DEPTH_STEP) {
            uint turn = l / DEPTH_STEP % 2;
            multiply_step(sums, steps + turn, y, x);
            publish(&share, steps + (1 - turn), item);
            fetch(&share, a, b, min(l + 2 * DEPTH_STEP, last));
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        write_sums(sums, THIS_TILE, patch.product, patch.row + y * ROW_RUN,
                   patch.column + x * WIDTH, accumulate || start > 0);
    }
}

#else

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const real *restrict left, __global const real *restrict right,
              PRODUCT_ARGUMENTS) {
    Patch patch = THIS_PATCH;
    uint item = get_local_id(0);
    uint row = patch.row + item / GROUP_COLUMNS * ROW_RUN;
    uint column = patch.column + item % GROUP_COLUMNS * WIDTH;
    if (row >= rows || column >= columns || SKIPPED(patch)) return;

    __global const real *a = find_row(left, patch.left_block, rows, depth, row), *b[ITEM_VECTORS];
    UNROLL for (uint j = 0; j < ITEM_VECTORS; j++)
        b[j] = find_row(right, patch.right_block, columns, depth, column + COLUMN_OFFSET(j));

    for (uint start = 0; start < depth; start += RUN_DEPTH) {
        vector sums[ITEM_ROWS][ITEM_VECTORS];
        clear(sums);
        size_t end = min(start + RUN_DEPTH, depth) * STRIP;
        for (size_t line = start * STRIP; line < end; line += DEPTH_STEP * STRIP)
            UNROLL for (uint l = 0; l < DEPTH_STEP; l++) {
                size_t at = line + l * STRIP;
                EACH_SUM(i, j) sums[i][j] += a[at + i] * *(__global const vector *)(b[j] + at);
            }
        write_sums(sums, THIS_TILE, patch.product, row, column, accumulate || start > 0);
    }
}

#endif
