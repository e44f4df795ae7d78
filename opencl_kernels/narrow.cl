// Rounds or wraps a tile's sums to the narrower type of the result, which then downloads sooner.

#include "common.cl"

// `stored` follows NARROW_TYPES in profiles/kernels.py.
__kernel void narrow(__global const real *restrict sums, __global char *restrict result,
                     ulong entries, uint stored) {
    ulong entry = get_global_id(0);
    if (entry >= entries) return;
#if WHOLE
    if (stored >= 6) ((__global ushort *)result)[entry] = sums[entry];
    else result[entry] = stored == 3 ? sums[entry] != 0 : sums[entry];
#else
    vstore_half_rte(sums[entry], entry, (__global half *)result);
#endif
}
