// The device rungs below hetmm's own. Each stores c = a * b, where a is m x k, b is k x n, and all
// are dense and row-major. The host defines REAL, and EDGE: a work-group has EDGE * EDGE items.
// Ranges are rounded up to whole work-groups, so some items have no entry.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define OPERANDS \
    __global const REAL *a, __global const REAL *b, __global REAL *c, uint m, uint n, uint k
#define LINE_OF_ITEMS __attribute__((reqd_work_group_size(EDGE * EDGE, 1, 1)))
#define SQUARE_OF_ITEMS __attribute__((reqd_work_group_size(EDGE, EDGE, 1)))

// One entry, straight from global memory.
void store_entry(OPERANDS, size_t i, size_t j)
{
    if (i >= m || j >= n)
        return;
    REAL sum = 0;
    for (size_t l = 0; l < k; l++)
        sum += a[i * k + l] * b[l * n + j];
    c[i * n + j] = sum;
}

__kernel LINE_OF_ITEMS void flat(OPERANDS)
{
    store_entry(a, b, c, m, n, k, get_global_id(0) / n, get_global_id(0) % n);
}

// Dimension 0 varies fastest, so neighbouring items here read addresses a whole row of a apart.
__kernel SQUARE_OF_ITEMS void strided(OPERANDS)
{
    store_entry(a, b, c, m, n, k, get_global_id(0), get_global_id(1));
}

// Neighbouring items read one entry of a, and neighbouring entries of b.
__kernel SQUARE_OF_ITEMS void coalesced(OPERANDS)
{
    store_entry(a, b, c, m, n, k, get_global_id(1), get_global_id(0));
}

// The group loads a tile of each operand, an entry an item, and every item reads EDGE of each.
// That gains less than EDGE times, since the caches caught many of those reads already.
// Items with no entry still load, and must reach the barriers.
__kernel SQUARE_OF_ITEMS void local_tiles(OPERANDS)
{
    __local REAL a_tile[EDGE][EDGE], b_tile[EDGE][EDGE];
    const size_t i = get_global_id(1), j = get_global_id(0);
    const uint row = get_local_id(1), column = get_local_id(0);

    REAL sum = 0;
    for (size_t front = 0; front < k; front += EDGE) {
        a_tile[row][column] = i < m && front + column < k ? a[i * k + front + column] : 0;
        b_tile[row][column] = j < n && front + row < k ? b[(front + row) * n + j] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint l = 0; l < EDGE; l++)
            sum += a_tile[row][l] * b_tile[l][column];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (i < m && j < n)
        c[i * n + j] = sum;
}
