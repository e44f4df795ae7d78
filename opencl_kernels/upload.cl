// Included by the prepare kernels: reads blocks as they lay on the host.
//
// An upload buffer holds dense blocks of rows × depth entries, one after another, by rows or by
// columns. A complex block (reals = 2) reads as a real one of twice the rows, real parts in the
// even rows. `rows` counts real rows. Entries may be `stored` in a narrower type than `real`.

#define UPLOAD_ARGUMENTS                                                                      \
    __global const char *restrict upload, uint count, uint rows, uint depth, uint rows_first, \
    uint reals, uint stored

// Fills the array `to` from (row, l) of one block, moving by (down, across) from entry to entry.
// Entries outside the block are zero: that is how panels get their padding.
#define READ_RUN(to, block, row, l, down, across)                                                \
    read_run(to, sizeof(to) / sizeof(real), upload, rows, depth, rows_first, reals, stored, block, \
             row, l, down, across)

INLINE ulong find_entry(uint rows, uint depth, uint rows_first, uint reals, uint row, uint l) {
    uint part = row & (reals - 1);
    ulong row_start = rows_first ? (ulong)(row - part) * depth + part : row;
    return row_start + (ulong)l * (rows_first ? reals : rows);
}

// The cases follow NARROW_TYPES in profiles/kernels.py. Each has its own loop, so that all of its
// loads are in flight at once.
INLINE void read_run(real *to, uint length, __global const char *restrict upload, uint rows,
                     uint depth, uint rows_first, uint reals, uint stored, uint block, uint row,
                     uint l, uint down, uint across) {
#define READ(value)                                                                           \
    UNROLL for (uint e = 0; e < length; e++) {                                                \
        uint r = row + e * down, c = l + e * across;                                          \
        ulong at = (ulong)block * rows * depth + find_entry(rows, depth, rows_first, reals, r, c); \
        to[e] = r < rows && c < depth ? (real)(value) : (real)0;                              \
    }                                                                                         \
    break
#define AS(type) ((__global const type *)upload)[at]
    switch (stored) {
#if WHOLE
    case 3: READ(AS(uchar) != 0);
    case 4: READ(AS(char));
    case 5: READ(AS(uchar));
    case 6: READ(AS(short));
    case 7: READ(AS(ushort));
    case 8: READ(AS(int));
    case 9: READ(AS(uint));
#else
    case 1: READ(vload_half(at, (__global const half *)upload));
    case 2: READ(as_float((uint)AS(ushort) << 16));
#endif
    default: READ(AS(real));
    }
#undef AS
#undef READ
}
