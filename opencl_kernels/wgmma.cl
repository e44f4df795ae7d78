// tile (+)= left · rightᵀ in float32 on Hopper's tensor cores, from panels of slabs (slabs.cl).
//
// Two warpgroups of 128 items share a patch of SHEET_ROWS × PATCH_COLUMNS. Each takes 64 rows, and
// while one adds up what the tensor cores gave it, the other keeps them busy.
//
//                      right slab 0    right slab 1, if the patch is wide
//                    ┌───────────────┬───────────────┐
//         left slab  │          warpgroup 0          │
//                    ├───────────────┼───────────────┤
//                    │          warpgroup 1          │
//                    └───────────────┴───────────────┘
//
// Slabs arrive by bulk copy in a ring of stages (ring.cl), which work-item 0 feeds.

#include "common.cl"
#include "ptx.cl"
#include "slabs.cl"

#define SHELVES (PATCH_COLUMNS / SHEET_ROWS)
#define STAGE_BYTES ((1 + SHELVES) * SLAB_BYTES)

// A wgmma reads its left operand from shared memory or from registers. This picks whichever
// measured faster.
#define LEFT_IN_REGISTERS (SLICES == 3 && SHELVES == 1)

#define WIDTH 2
#define ITEM_ROWS 2
#define ITEM_VECTORS (PATCH_COLUMNS / 8)
#define ROW_OFFSET(i) (8 * (i))
#define COLUMN_OFFSET(j) (8 * (j))

#include "tile.cl"
#include "ring.cl"

INLINE void start_loading(uint ring, __global const char *sources[1 + SHELVES], uint step) {
    announce(ring, step);
    UNROLL for (uint s = 0; s <= SHELVES; s++)
        start_bulk_copy(ring, step, s * SLAB_BYTES, sources[s] + (ulong)step * SLAB_BYTES,
                        SLAB_BYTES);
}

#define PART(d) SIXTY_FOUR("+f", d, 0)
#define WGMMA \
    SM_90A "wgmma.mma_async.sync.aligned.m64n128k16.f32." SLICE_TYPES " {" FIRST_SIXTY_FOUR "},"

// `start_wgmma` starts part (+)= a · bᵀ, where a is 64 × 16 and b is 128 × 16. `take_left` makes
// its operand a from stretch k of a sheet.
#if LEFT_IN_REGISTERS

typedef uint Left[4];

INLINE void take_left(Left a, uint sheet, uint k, uint warp, uint lane) {
    load_matrices(a, sheet + chunk_offset(16 * warp + lane % 16, 2 * k + lane / 16));
}

INLINE void start_wgmma(float part[64], const Left a, ulong b, uint add) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0;"
                 WGMMA " {%64, %65, %66, %67}, %68, p, 1, 1, 0;\n}"
                 : PART(part)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

#else

typedef ulong Left[1];

INLINE void take_left(Left a, uint sheet, uint k, uint warp, uint lane) {
    a[0] = descriptor(sheet + warp / 4 * (SHEET_BYTES / 2)) + 2 * k;
}

INLINE void start_wgmma(float part[64], const Left a, ulong b, uint add) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0;" WGMMA " %64, %65, p, 1, 1, 0, 0;\n}"
                 : PART(part) : "l"(a[0]), "l"(b), "r"(add));
}

#endif

// Starts part = left slab · right slabᵀ, for this warpgroup's rows.
INLINE void start_product(float part[64], Left a[LAYERS][STRETCHES], uint right_slab) {
    ulong b = descriptor(right_slab);
    uint started = 0;
    asm volatile(SM_90A "wgmma.fence.sync.aligned;" ::: "memory");
    EACH_LAYER_PAIR(p, q)
        UNROLL for (uint k = 0; k < STRETCHES; k++)
            start_wgmma(part, a[p][k], b + q * SHEET_CHUNKS + 2 * k, started++);
    asm volatile(SM_90A "wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Naming `part` as an output keeps the compiler from reading it any sooner.
INLINE void finish_product(float part[64]) {
    asm volatile("bar.warp.sync 0xffffffff;" SM_90A "wgmma.wait_group.sync.aligned 0;"
                 : PART(part) :: "memory");
}

// In PTX, since the compiler would put off plain adds, and spill a copy of `part` until then.
INLINE void add_part(float total[64], const float part[64]) {
    UNROLL for (uint e = 0; e < 64; e++)
        asm volatile("add.rn.f32 %0, %0, %1;" : "+f"(total[e]) : "f"(part[e]));
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(SLAB_ARGUMENTS) {
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;
    uint item = get_local_id(0), warp = item / WARP, lane = item % WARP;
    uint steps = ceil_div(depth, SLAB_DEPTH);

    uint ring = find_ring();
    __global const char *sources[1 + SHELVES] = {LEFT_SLABS(patch)};
    UNROLL for (uint s = 0; s < SHELVES; s++) sources[1 + s] = RIGHT_SLABS(patch, s);
    if (item == 0) {
        create_barriers(ring);
        for (uint step = 0; step < min((uint)STAGES, steps); step++)
            start_loading(ring, sources, step);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint start = 0; start < steps; start += RUN_SLABS) {
        float totals[SHELVES][64] = {{0}}, part[64] = {0};

        for (uint step = start; step < min(start + RUN_SLABS, steps); step++) {
            uint slabs = stage(ring, step);
            await(full(ring, step), step);

            Left a[LAYERS][STRETCHES];
            UNROLL for (uint p = 0; p < LAYERS; p++)
                UNROLL for (uint k = 0; k < STRETCHES; k++)
                    take_left(a[p][k], slabs + p * SHEET_BYTES, k, warp, lane);

            UNROLL for (uint s = 0; s < SHELVES; s++) {
                start_product(part, a, slabs + (1 + s) * SLAB_BYTES);
                // While the tensor cores work, refill the stage of the step before.
                if (s == 0 && item == 0 && step > 0 && step - 1 + STAGES < steps) {
                    await(empty(ring, step - 1), step - 1);
                    start_loading(ring, sources, step - 1 + STAGES);
                }
                finish_product(part);
                if (s == SHELVES - 1 && lane == 0) arrive(empty(ring, step));
                add_part(totals[s], part);
            }
        }

        vector sums[ITEM_ROWS][ITEM_VECTORS];
        EACH_SUM(i, j) {
            uint e = j % 16 * 4 + i * 2;
            sums[i][j] = (vector)(totals[j / 16][e], totals[j / 16][e + 1]);
        }
        uint row = patch.row + 16 * warp + lane / 4, column = patch.column + lane % 4 * WIDTH;
        UNSHIFT(sums, patch, row, column);
        write_sums(sums, THIS_TILE, patch.product, row, column, accumulate || start > 0);
    }
}
