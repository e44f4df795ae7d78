// tile (+)= left · rightᵀ in float32 on Hopper's tensor cores, from panels of slabs (slabs.cl).
//
// Two warpgroups of 128 items share a patch of SLAB_ROWS × PATCH_COLUMNS. Each takes 64 rows, and
// while one adds up what the tensor cores gave it, the other keeps them busy.
//
//                      right slab 0    right slab 1, if the patch is wide
//                    ┌───────────────┬───────────────┐
//         left slab  │          warpgroup 0          │
//                    ├───────────────┼───────────────┤
//                    │          warpgroup 1          │
//                    └───────────────┴───────────────┘
//
// Slabs arrive by bulk copy in a ring of STAGES in shared memory. Each stage has two barriers:
// `full` counts the bytes that have landed, and `empty` the warps that have finished with them.
//
// `shift` is the sum of the two panels' shifts. The host uncomments the instructions marked
// SM_90A once it has retargeted the PTX.

#include "common.cl"
#include "ptx.cl"
#include "slabs.cl"

#define RIGHT_SLABS (PATCH_COLUMNS / SLAB_ROWS)
#define STAGE_BYTES ((1 + RIGHT_SLABS) * SLAB_BYTES)

// A wgmma reads its left operand from shared memory or from registers. This picks whichever
// measured faster.
#define LEFT_IN_REGISTERS (SLICES == 3 && RIGHT_SLABS == 1)

#define WIDTH 2
#define ITEM_ROWS 2
#define ITEM_VECTORS (PATCH_COLUMNS / 8)
#define ROW_OFFSET(i) (8 * (i))
#define COLUMN_OFFSET(j) (8 * (j))

#include "tile.cl"

#define SM_90A "\n//sm_90a "

#if SLICES == 3
#define SLICE_TYPES "bf16.bf16"
#else
#define SLICE_TYPES "f16.f16"
#endif

// The ring of stages

typedef struct {
    uint stages;  // shared address of the first; the barriers follow the last
    __global const char *sources[1 + RIGHT_SLABS];
} Ring;

INLINE uint stage(const Ring *ring, uint step) {
    return ring->stages + step % STAGES * STAGE_BYTES;
}

INLINE uint full(const Ring *ring, uint step) {
    return ring->stages + STAGES * STAGE_BYTES + step % STAGES * 16;
}

INLINE uint empty(const Ring *ring, uint step) { return full(ring, step) + 8; }

INLINE void create_barriers(const Ring *ring) {
    UNROLL for (uint step = 0; step < STAGES; step++) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full(ring, step)) : "memory");
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     :: "r"(empty(ring, step)), "n"(GROUP_SIZE / WARP) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void arrive(uint mbarrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(mbarrier) : "memory");
}

INLINE void await(uint mbarrier, uint step) {
    uint done;
    do {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     " selp.u32 %0, 1, 0, p;}"
                     : "=r"(done) : "r"(mbarrier), "r"(step / STAGES % 2) : "memory");
    } while (!done);
}

INLINE void start_loading(const Ring *ring, uint step) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(full(ring, step)), "n"(STAGE_BYTES) : "memory");
    UNROLL for (uint s = 0; s <= RIGHT_SLABS; s++)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1], %2, [%3];"
                     :: "r"(stage(ring, step) + s * SLAB_BYTES),
                        "l"(ring->sources[s] + (ulong)step * SLAB_BYTES), "n"(SLAB_BYTES),
                        "r"(full(ring, step)) : "memory");
}

// The tensor cores

// A matrix in shared memory: its address, 512 bytes between groups of 8 rows, the 64-byte swizzle.
INLINE ulong descriptor(uint address) {
    return (ulong)((address & 0x3ffff) >> 4) | 1UL << 16 | (512UL >> 4) << 32 | 2UL << 62;
}

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(d, i) FOUR(d, i), FOUR(d, i + 4), FOUR(d, i + 8), FOUR(d, i + 12)
#define SIXTY_FOUR(d) SIXTEEN(d, 0), SIXTEEN(d, 16), SIXTEEN(d, 32), SIXTEEN(d, 48)
#define WGMMA SM_90A "wgmma.mma_async.sync.aligned.m64n128k16.f32." SLICE_TYPES        \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"          \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31," \
    " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
    " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"

// `start_wgmma` starts part (+)= a · bᵀ, where a is 64 × 16 and b is 128 × 16. `take_left` makes
// its operand a from stretch k of a slice.
#if LEFT_IN_REGISTERS

typedef uint Left[4];

INLINE void take_left(Left a, uint slice, uint k, uint warp, uint lane) {
    load_matrices(a, slice + chunk_offset(16 * warp + lane % 16, 2 * k + lane / 16));
}

INLINE void start_wgmma(float part[64], const Left a, ulong b, uint add) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0;"
                 WGMMA " {%64, %65, %66, %67}, %68, p, 1, 1, 0;\n}"
                 : SIXTY_FOUR(part)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

#else

typedef ulong Left[1];

INLINE void take_left(Left a, uint slice, uint k, uint warp, uint lane) {
    a[0] = descriptor(slice + warp / 4 * (SLICE_BYTES / 2)) + 2 * k;
}

INLINE void start_wgmma(float part[64], const Left a, ulong b, uint add) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0;" WGMMA " %64, %65, p, 1, 1, 0, 0;\n}"
                 : SIXTY_FOUR(part) : "l"(a[0]), "l"(b), "r"(add));
}

#endif

// Starts part = left slab · right slabᵀ, for this warpgroup's rows.
INLINE void start_product(float part[64], Left a[SLICES][STRETCHES], uint right_slab) {
    ulong b = descriptor(right_slab);
    uint started = 0;
    asm volatile(SM_90A "wgmma.fence.sync.aligned;" ::: "memory");
    EACH_SLICE_PAIR(p, q)
        UNROLL for (uint k = 0; k < STRETCHES; k++)
            start_wgmma(part, a[p][k], b + q * SLICE_CHUNKS + 2 * k, started++);
    asm volatile(SM_90A "wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Naming `part` as an output keeps the compiler from reading it any sooner.
INLINE void finish_product(float part[64]) {
    asm volatile("bar.warp.sync 0xffffffff;" SM_90A "wgmma.wait_group.sync.aligned 0;"
                 : SIXTY_FOUR(part) :: "memory");
}

// In PTX, since the compiler would put off plain adds, and spill a copy of `part` until then.
INLINE void add_part(float total[64], const float part[64]) {
    UNROLL for (uint e = 0; e < 64; e++)
        asm volatile("add.rn.f32 %0, %0, %1;" : "+f"(total[e]) : "f"(part[e]));
}

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const char *restrict left, __global const char *restrict right,
              PRODUCT_ARGUMENTS, int shift) {
    Patch patch = THIS_PATCH;
    if (upper && below_diagonal(patch)) return;
    uint item = get_local_id(0), warp = item / WARP, lane = item % WARP;
    uint steps = ceil_div(depth, SLAB_DEPTH);

    // Item 0 feeds the ring. The swizzle works on addresses, so the stages must be aligned to it.
    Ring ring;
    ring.stages = ceil_div(shared_memory(), 1024) * 1024;
    ring.sources[0] = left + find_slabs(patch.left_block, rows, depth, patch.row);
    UNROLL for (uint s = 0; s < RIGHT_SLABS; s++)
        ring.sources[1 + s] =
            right + find_slabs(patch.right_block, columns, depth, patch.column + s * SLAB_ROWS);
    if (item == 0) {
        create_barriers(&ring);
        for (uint step = 0; step < min((uint)STAGES, steps); step++) start_loading(&ring, step);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint start = 0; start < steps; start += RUN_SLABS) {
        float totals[RIGHT_SLABS][64] = {{0}}, part[64] = {0};

        for (uint step = start; step < min(start + RUN_SLABS, steps); step++) {
            uint slabs = stage(&ring, step);
            await(full(&ring, step), step);

            Left a[SLICES][STRETCHES];
            UNROLL for (uint p = 0; p < SLICES; p++)
                UNROLL for (uint k = 0; k < STRETCHES; k++)
                    take_left(a[p][k], slabs + p * SLICE_BYTES, k, warp, lane);

            UNROLL for (uint s = 0; s < RIGHT_SLABS; s++) {
                start_product(part, a, slabs + (1 + s) * SLAB_BYTES);
                // While the tensor cores work, refill the stage of the step before.
                if (s == 0 && item == 0 && step > 0 && step - 1 + STAGES < steps) {
                    await(empty(&ring, step - 1), step - 1);
                    start_loading(&ring, step - 1 + STAGES);
                }
                finish_product(part);
                if (s == RIGHT_SLABS - 1 && lane == 0) arrive(empty(&ring, step));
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
        write_sums(sums, tile, rows, columns, patch.product, row, column, accumulate || start > 0);
    }
}
