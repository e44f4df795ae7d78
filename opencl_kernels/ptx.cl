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
