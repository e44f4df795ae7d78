// Included by the prepare kernels: reads blocks as they lay on the host.
//
// An upload buffer holds dense blocks of rows × depth entries, one after another, by rows or by
// columns. A complex block (reals = 2) reads as a real one of twice the rows, real parts in the
// even rows. `rows` counts real rows. Entries may be `stored` in a narrower type than `real`.
//
// With a `pitch`, the blocks are slices, one depth after another, of a view of a matrix that stays
// on the device. It begins at real number `origin`, and its lines are `pitch` apart.
//
// A complex view is `paired`: each entry is two terms, so that one real product gives the complex
// one, with its parts side by side:
//
//     left (reals = 1)   [ re  im ]          right (reals = 2)   ┌ re  im ┐
//                                                                └ im  re ┘
//
// Bit 2i + j of `signs` negates the number in row i and column j of each of these.

#define UPLOAD_ARGUMENTS                                                                      \
    __global const char *restrict upload, uint count, uint rows, uint depth, uint rows_first, \
    uint reals, uint stored, ulong origin, uint pitch, uint paired, uint signs

// Fills the array `to` from (row, l) of one block, moving by (down, across) from entry to entry.
// Entries outside the block are zero: that is how panels get their padding.
#define READ_RUN(to, block, row, l, down, across)                                                \
    read_run(to, sizeof(to) / sizeof(real), upload, count, rows, depth, rows_first, reals, stored, \
             origin, pitch, paired, signs, block, row, l, down, across)

INLINE ulong find_entry(uint rows, uint depth, uint rows_first, uint reals, uint row, uint l) {
    uint part = row & (reals - 1);
    ulong row_start = rows_first ? (ulong)(row - part) * depth + part : row;
    return row_start + (ulong)l * (rows_first ? reals : rows);
}

// The cases follow NARROW_TYPES in profiles/kernels.py. Each has its own loop, so that all of its
// loads are in flight at once.
INLINE void read_run(real *to, uint length, UPLOAD_ARGUMENTS, uint block, uint row, uint l,
                     uint down, uint across) {
#if !WHOLE
    if (pitch) {
        uint row_pitch = rows_first ? pitch : 1 + paired;
        uint term_pitch = rows_first ? 1 + paired : pitch;
        __global const real *view = (__global const real *)upload + origin;
        view += (ulong)block * (depth >> paired) * term_pitch;
        UNROLL for (uint e = 0; e < length; e++) {
            uint r = row + e * down, c = l + e * across, i = r & (reals - 1), j = c & paired;
            ulong at = (ulong)(r >> (reals - 1)) * row_pitch + (ulong)(c >> paired) * term_pitch;
            real x = r < rows && c < depth ? view[at + (i ^ j)] : (real)0;
            to[e] = signs >> (2 * i + j) & 1 ? -x : x;
        }
        return;
    }
#endif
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
