// Included by every program: the type of the sums, and a few words of shorthand.
//
// `real` has REAL_BYTES. With WHOLE it is an integer: unsigned, so that it wraps.

#if WHOLE && REAL_BYTES == 8
#define REAL ulong
#elif WHOLE
#define REAL uint
#elif REAL_BYTES == 8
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

#if !WHOLE

// x · 2^exponent, in two factors because 2^exponent itself may lie outside the type.
INLINE real shifted(real x, int exponent) {
#if REAL_BYTES == 8
    int first = max(exponent / 2, -1022), second = max(exponent - exponent / 2, -1022);
    return x * as_double((long)(first + 1023) << 52) * as_double((long)(second + 1023) << 52);
#else
    int first = max(exponent / 2, -126), second = max(exponent - exponent / 2, -126);
    return x * as_float((first + 127) << 23) * as_float((second + 127) << 23);
#endif
}

#endif
