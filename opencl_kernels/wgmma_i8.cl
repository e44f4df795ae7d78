// Products of int8 planes (planes.cl) on Hopper's tensor cores.
//
// Two warpgroups each take 64 rows of the patch. Their sums are exact, so they stay in the tensor
// cores from first to last. A stage of the ring (ring.cl) holds two sheets of depth:
//
//     ┌────────┬────────┬───────────────────┬───────────────────┐
//     │ left 0 │ left 1 │ right 0, 256 rows │ right 1, 256 rows │
//     └────────┴────────┴───────────────────┴───────────────────┘

#include "common.cl"
#include "ptx.cl"
#include "planes.cl"

#define STAGE_BYTES (6 * SHEET_BYTES)

#include "ring.cl"

INLINE uint quad_row(uint item, uint q) { return item / WARP * 16 + item % WARP / 4; }

INLINE uint quad_column(uint item, uint q) { return 8 * q + item % 4 * 2; }

INLINE void start_loading(uint ring, const Planes *planes, uint step) {
    announce(ring, step);
    start_bulk_copy(ring, step, 0, left_sheet(planes, 2 * step), 2 * SHEET_BYTES);
    UNROLL for (uint s = 0; s < 4; s++) {
        __global const char *from = right_sheet(planes, s % 2, 2 * step) + s / 2 * SHEET_BYTES;
        start_bulk_copy(ring, step, (2 + s) * SHEET_BYTES, from, SHEET_BYTES);
    }
}

#define ALL_SUMS(d) SIXTY_FOUR("+r", d, 0), SIXTY_FOUR("+r", d, 64)

// Starts sums += a · bᵀ, where a is 64 × 32 and b is 256 × 32.
INLINE void start_wgmma(int sums[128], ulong a, ulong b) {
    asm volatile("{.reg .pred p; setp.eq.b32 p, 0, 0;" SM_90A
                 "wgmma.mma_async.sync.aligned.m64n256k32.s32." PLANE_TYPES " {" FIRST_SIXTY_FOUR
                 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
                 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
                 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109"
                 ", %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122"
                 ", %123, %124, %125, %126, %127}, %128, %129, p;\n}"
                 : ALL_SUMS(sums) : "l"(a), "l"(b));
}

INLINE void sum_planes(int sums[128], const Planes *planes) {
    uint item = get_local_id(0), ring = find_ring(), steps = planes->pairs * planes->sheets / 2;
    if (item == 0) {
        create_barriers(ring);
        for (uint step = 0; step < min((uint)STAGES, steps); step++)
            start_loading(ring, planes, step);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLL for (uint e = 0; e < 128; e++) sums[e] = 0;
    for (uint step = 0; step < steps; step++) {
        ulong a = descriptor(stage(ring, step) + item / 128 * (SHEET_BYTES / 2));
        ulong b = descriptor(stage(ring, step) + 2 * SHEET_BYTES);
        await(full(ring, step), step);
        asm volatile(SM_90A "wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (uint s = 0; s < 2; s++)
            UNROLL for (uint k = 0; k < STRETCHES; k++)
                start_wgmma(sums, a + s * SHEET_CHUNKS + 2 * k, b + 2 * s * SHEET_CHUNKS + 2 * k);
        asm volatile(SM_90A "wgmma.commit_group.sync.aligned;" ::: "memory");

        // While the tensor cores work, refill the stage of the step before.
        if (item == 0 && step > 0 && step - 1 + STAGES < steps) {
            await(empty(ring, step - 1), step - 1);
            start_loading(ring, planes, step - 1 + STAGES);
        }
        // Naming the sums as outputs keeps the compiler from reading them any sooner.
        asm volatile("bar.warp.sync 0xffffffff;" SM_90A "wgmma.wait_group.sync.aligned 0;"
                     : ALL_SUMS(sums) :: "memory");
        if (item % WARP == 0) arrive(empty(ring, step));
    }
}
