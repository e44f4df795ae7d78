// Included by Hopper's kernels: a ring of STAGES in shared memory that bulk copies fill, and how
// the tensor cores are told of it. The includer defines STAGE_BYTES.
//
// Each stage has two barriers: `full` counts the bytes that have landed, and `empty` the warps that
// have finished with them. `ring` is the shared address of the first stage.

// The host uncomments the instructions marked so, once it has retargeted the PTX.
#define SM_90A "\n//sm_90a "

INLINE uint stage(uint ring, uint step) { return ring + step % STAGES * STAGE_BYTES; }

INLINE uint full(uint ring, uint step) { return ring + STAGES * STAGE_BYTES + step % STAGES * 16; }

INLINE uint empty(uint ring, uint step) { return full(ring, step) + 8; }

// The swizzle works on addresses, so the stages must be aligned to it.
INLINE uint find_ring(void) { return ceil_div(shared_memory(), 1024) * 1024; }

INLINE void create_barriers(uint ring) {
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

// One work-item announces a step, then starts the copies that together fill its stage.
INLINE void announce(uint ring, uint step) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(full(ring, step)), "n"(STAGE_BYTES) : "memory");
}

INLINE void start_bulk_copy(uint ring, uint step, uint at, __global const char *from, uint bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :: "r"(stage(ring, step) + at), "l"(from), "r"(bytes), "r"(full(ring, step))
                 : "memory");
}

// A matrix of sheets: its address, 512 bytes between groups of 8 rows, the 64-byte swizzle.
INLINE ulong descriptor(uint address) {
    return (ulong)((address & 0x3ffff) >> 4) | 1UL << 16 | (512UL >> 4) << 32 | 2UL << 62;
}

// The operands of a wgmma's sums, with the constraint `kind`.
#define FOUR(kind, d, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])
#define SIXTEEN(kind, d, i) \
    FOUR(kind, d, i), FOUR(kind, d, i + 4), FOUR(kind, d, i + 8), FOUR(kind, d, i + 12)
#define SIXTY_FOUR(kind, d, i) \
    SIXTEEN(kind, d, i), SIXTEEN(kind, d, i + 16), \
    SIXTEEN(kind, d, i + 32), SIXTEEN(kind, d, i + 48)
#define FIRST_SIXTY_FOUR                                                               \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"            \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31," \
    " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47," \
    " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
