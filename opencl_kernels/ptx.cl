// Included by the NVIDIA kernels: the PTX instructions that OpenCL C has no words for.
//
// Shared memory is addressed by byte, with the 32-bit addresses that these instructions take.

#define QUOTE_EXPANDED(text) #text
#define QUOTE(text) QUOTE_EXPANDED(text)

#define WARP 32

// Declares the kernel's SHARED_BYTES. The driver reports 48 KiB of local memory, yet allows all
// that the multiprocessor has when it is declared statically.
INLINE uint shared_memory(void) {
    uint address;
    asm volatile(".shared .align 1024 .b8 pool[" QUOTE(SHARED_BYTES) "]; mov.u32 %0, pool;"
                 : "=r"(address));
    return address;
}

// Starts to copy 16 bytes. `close_copies` makes a batch of those started since its last call, and
// AWAIT_COPIES holds the whole work-group until only the newest `pending` batches are in flight.
INLINE void start_copy(uint to, __global const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
}

// Starts this work-item's share of a copy that the whole group makes.
INLINE void start_copies(uint to, __global const char *from, uint bytes) {
    uint mine = get_local_id(0) * 16;
    UNROLL for (uint at = 0; at < bytes; at += GROUP_SIZE * 16)
        start_copy(to + mine + at, from + mine + at);
}

INLINE void close_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

#define AWAIT_COPIES(pending)                                               \
    do {                                                                    \
        asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory"); \
        barrier(CLK_LOCAL_MEM_FENCE);                                       \
    } while (0)

// Loads four 8 × 8 matrices of 16-bit numbers. Lane 8q + r names row r of matrix q, and lane 4r + c
// receives columns 2c and 2c + 1 of row r of each.
INLINE void load_matrices(uint to[4], uint row_address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row_address) : "memory");
}

// Pairs of 16-bit numbers, rounded to nearest, the first in the low half.

INLINE uint to_bfloat16_pair(float first, float second) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE uint to_float16_pair(float first, float second) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE float2 from_float16_pair(uint pair) {
    float first, second;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(first), "=f"(second) : "r"(pair));
    return (float2)(first, second);
}
