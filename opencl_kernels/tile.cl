// Included by the floating-point and portable kernels: how a work-group's sums get to the tile.
//
// The includer defines
//     ITEM_ROWS × ITEM_VECTORS           the sums of one work-item, each a vector of WIDTH columns
//     ROW_OFFSET(i), COLUMN_OFFSET(j)    where sums[i][j] lies, counted from sums[0][0]

#include "patch.cl"

#if WIDTH == 1
typedef real vector;
#define load_unaligned(from) (*(from))
#define store_unaligned(value, to) (*(to) = (value))
#else
typedef PASTE(REAL, WIDTH) vector;
#define load_unaligned(from) PASTE(vload, WIDTH)(0, from)
#define store_unaligned(value, to) PASTE(vstore, WIDTH)(value, 0, to)
#endif

typedef union {
    vector whole;
    real lane[WIDTH];
} Lanes;

#define EACH_SUM(i, j) \
    UNROLL for (uint i = 0; i < ITEM_ROWS; i++) UNROLL for (uint j = 0; j < ITEM_VECTORS; j++)

// Wide vectors mean a CPU, where unrolling the lanes would only slow the compiler.
#if WIDTH <= 4
#define EACH_LANE(e) UNROLL for (uint e = 0; e < WIDTH; e++)
#else
#define EACH_LANE(e) _Pragma("nounroll") for (uint e = 0; e < WIDTH; e++)
#endif

INLINE void clear(vector sums[ITEM_ROWS][ITEM_VECTORS]) { EACH_SUM(i, j) sums[i][j] = 0; }

// Stores or adds a work-item's sums, the first of them at (row, column), clipped to the tile.
// All loads come before all stores, so that their latencies overlap. `sums` is overwritten.
INLINE void write_sums(vector sums[ITEM_ROWS][ITEM_VECTORS], TILE_PARAMETERS, uint product,
                       uint row, uint column, bool add) {
    __global real *first = tile + origin + ((ulong)product * rows + row) * pitch + column;
#define AT(i, j) (first + (ulong)ROW_OFFSET(i) * pitch + COLUMN_OFFSET(j))
#define INSIDE(i, j, e) (row + ROW_OFFSET(i) < rows && column + COLUMN_OFFSET(j) + (e) < columns)
    bool whole = INSIDE(ITEM_ROWS - 1, ITEM_VECTORS - 1, WIDTH - 1);

    // A CPU's wide vectors may lie anywhere. A GPU moves a vector at once only if it is aligned.
    if (whole && WIDTH > 4) {
        if (add) EACH_SUM(i, j) sums[i][j] += load_unaligned(AT(i, j));
        EACH_SUM(i, j) store_unaligned(sums[i][j], AT(i, j));
    } else if (whole && (origin | pitch) % WIDTH == 0) {
        if (add) EACH_SUM(i, j) sums[i][j] += *(__global vector *)AT(i, j);
        EACH_SUM(i, j) *(__global vector *)AT(i, j) = sums[i][j];
    } else {
        if (add) EACH_SUM(i, j) {
            Lanes old;
            EACH_LANE(e) old.lane[e] = INSIDE(i, j, e) ? AT(i, j)[e] : 0;
            sums[i][j] += old.whole;
        }
        EACH_SUM(i, j) {
            Lanes sum = {sums[i][j]};
            EACH_LANE(e) if (INSIDE(i, j, e)) AT(i, j)[e] = sum.lane[e];
        }
    }
#undef AT
#undef INSIDE
}
