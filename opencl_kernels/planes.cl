// The panel format of the int8 kernels, and what they ask of the tensor cores.
//
// Each entry becomes one byte in each of several *planes*. A plane of a shelf is a whole number of
// pairs of sheets (sheets.cl):
//
//     planes[shelf][plane][l / 64]
//
// A program is two files. The first, such as mma_i8.cl, includes this one and defines
//
//     sum_planes(sums, planes)    the exact products of a patch, 128 × 256, over the given planes
//     quad_row(item, q)           where a work-item's sums 4q to 4q + 3 lie in the patch: two
//     quad_column(item, q)        neighbours in that row, then the two that are 8 rows below them
//
// The second says what the bytes mean: residues.cl, digits.cl or guard.cl.

#include "upload.cl"
#include "sheets.cl"
#include "patch.cl"

#define CHUNK_DEPTH 16
#define QUADS 32

#if PATCH_ROWS != SHEET_ROWS || PATCH_COLUMNS != 2 * SHEET_ROWS || GROUP_SIZE != 256
#error "a patch is one shelf by two, with 128 sums for each work-item"
#endif

#if SIGNED_PLANES
#define PLANE_TYPES "s8.s8"
#else
#define PLANE_TYPES "u8.u8"
#endif

#define EACH_QUAD(q) UNROLL for (uint q = 0; q < QUADS; q++)

INLINE uint plane_sheets(uint depth) { return 2 * ceil_div(depth, 2 * ROW_CHUNKS * CHUNK_DEPTH); }

// Asks for the sum of `pairs` products: of these planes, then of the next on the left and the one
// before on the right, and so on.
typedef struct {
    __global const char *left, *right[2];
    uint sheets, pairs;
} Planes;

// `left` and `right` are planes of the first shelf, and each shelf has `each` planes.
INLINE Planes find_planes(Patch patch, __global const char *left, __global const char *right,
                          uint rows, uint columns, uint sheets, uint each, uint pairs) {
    ulong shelf_bytes = (ulong)each * sheets * SHEET_BYTES;
    Planes planes;
    planes.left = left + find_shelf(patch.left_block, rows, patch.row) * shelf_bytes;
    UNROLL for (uint s = 0; s < 2; s++) {
        uint column = patch.column + s * SHEET_ROWS;
        planes.right[s] = right + find_shelf(patch.right_block, columns, column) * shelf_bytes;
    }
    planes.sheets = sheets;
    planes.pairs = pairs;
    return planes;
}

// Sheets are numbered straight through all the pairs.
INLINE __global const char *left_sheet(const Planes *planes, uint sheet) {
    return planes->left + sheet * SHEET_BYTES;
}

INLINE __global const char *right_sheet(const Planes *planes, uint shelf, uint sheet) {
    int back = planes->pairs > 1 ? 2 * (sheet - sheet % planes->sheets) : 0;
    return planes->right[shelf] + ((int)sheet - back) * SHEET_BYTES;
}

// Stores the low bytes of `bytes` as a chunk of one of a shelf's `each` planes.
INLINE void write_chunk(__global char *planes, Chunk chunk, uint sheets, uint each, uint plane,
                        const uint bytes[CHUNK_DEPTH]) {
    uint words[4] = {0};
    UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++) words[e / 4] |= (bytes[e] & 255) << e % 4 * 8;
    ulong sheet = ((ulong)chunk.shelf * each + plane) * sheets + chunk.sheet;
    *(__global uint4 *)(planes + sheet * SHEET_BYTES + chunk.offset) =
        (uint4)(words[0], words[1], words[2], words[3]);
}

// Stores or adds a quad whose first entry is (row, column) of one product, clipped to the tile.
INLINE void write_quad(const real quad[4], TILE_PARAMETERS, uint product, uint row, uint column,
                       bool add) {
    UNROLL for (uint h = 0; h < 2; h++) {
        if (row + 8 * h >= rows || column >= columns) return;
        __global real *to = tile + origin + ((ulong)product * rows + row + 8 * h) * pitch + column;
        if ((origin | pitch | columns) % 2 == 0) {
            PASTE(REAL, 2) pair = (PASTE(REAL, 2))(quad[2 * h], quad[2 * h + 1]);
            if (add) pair += *(__global PASTE(REAL, 2) *)to;
            *(__global PASTE(REAL, 2) *)to = pair;
        } else {
            UNROLL for (uint e = 0; e < 2; e++)
                if (column + e < columns) to[e] = add ? to[e] + quad[2 * h + e] : quad[2 * h + e];
        }
    }
}
