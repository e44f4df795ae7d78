// The panel format of the portable and float64 tensor-core kernels, and the kernel that writes it.
//
// A block is cut into strips of STRIP rows. A strip is stored line by line, a line being its STRIP
// entries at one depth. Rows and depth are padded with zeros to multiples of STRIP.
//
//     panel[block][strip][depth][STRIP]
//
// Padding in depth only ever meets padding, and padding in rows only reaches entries outside the
// tile, so no inf · 0 can leak into a result.

#include "upload.cl"

#define SQUARE_ITEMS (STRIP * STRIP / 4)

INLINE uint padded_depth(uint depth) { return ceil_div(depth, STRIP) * STRIP; }

// Where a row begins; its entries are STRIP apart. Rows past the end alias those of the last strip.
INLINE __global const real *find_row(__global const real *panel, uint block, uint rows, uint depth,
                                     uint row) {
    uint strips = ceil_div(rows, STRIP);
    ulong strip = (ulong)block * strips + min(row / STRIP, strips - 1);
    return panel + strip * padded_depth(depth) * STRIP + row % STRIP;
}

// A work-item writes four rows at one depth. Neighbours fill a square of a strip, and so read
// whole cache lines whichever way the block lies.
__kernel void prepare(UPLOAD_ARGUMENTS, __global PASTE(REAL, 4) *restrict panel) {
    size_t item = get_global_id(0);
    uint square = item / SQUARE_ITEMS, within = item % SQUARE_ITEMS;
    uint strips = ceil_div(rows, STRIP), squares = ceil_div(depth, STRIP);
    uint strip = square / squares, block = strip / strips;
    if (block >= count) return;

    uint row = strip % strips * STRIP + within * 4 % STRIP;
    uint l = square % squares * STRIP + within * 4 / STRIP;
    real run[4];
    READ_RUN(run, block, row, l, 1, 0);
    panel[item] = (PASTE(REAL, 4))(run[0], run[1], run[2], run[3]);
}
