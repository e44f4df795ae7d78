// Included by the prepare kernels: reads blocks as they lay on the host.
//
// An upload buffer holds dense blocks of rows × depth entries, one after another, by rows or by
// columns. A complex block (reals = 2) reads as a real one of twice the rows, real parts in the
// even rows. `rows` counts real rows.

#define UPLOAD_ARGUMENTS                                                                      \
    __global const real *restrict upload, uint count, uint rows, uint depth, uint rows_first, \
    uint reals

// The entry at (row, l) of one block, or zero outside it: that is how panels get their padding.
#define UPLOADED(block, row, l) uploaded(upload, rows, depth, rows_first, reals, block, row, l)

INLINE real uploaded(__global const real *restrict upload, uint rows, uint depth, uint rows_first,
                     uint reals, uint block, uint row, uint l) {
    uint part = row & (reals - 1);
    ulong row_start = rows_first ? (ulong)(row - part) * depth + part : row;
    uint stride = rows_first ? reals : rows;
    ulong at = (ulong)block * rows * depth + row_start + (ulong)l * stride;
    return row < rows && l < depth ? upload[at] : 0;
}
