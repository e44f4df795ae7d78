// Included by every program: the real type, chosen by REAL_BYTES, and a few words of shorthand.

#if REAL_BYTES == 8
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#else
#define REAL float
#endif

#define PASTE_EXPANDED(a, b) a##b
#define PASTE(a, b) PASTE_EXPANDED(a, b)

// An array stays in registers only if every function that sees it is inlined, and every loop over
// it is unrolled.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")

typedef REAL real;

INLINE uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }
