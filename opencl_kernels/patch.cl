// Included by the multiply kernels: their common arguments, and the patch that a work-group owns.
//
// A patch is PATCH_ROWS × PATCH_COLUMNS entries of the tile; both are even.

#define SHAPE_ARGUMENTS \
    uint left_count, uint right_count, uint rows, uint columns, uint depth, uint upper

// With `verdicts`, the launch does nothing unless the guard's verdict number `stamp` (guard.cl) is
// the one that it was launched for.
#define GATE_ARGUMENTS __global uint *verdicts, uint stamp, uint if_refused

// The tile begins at entry `origin` of its buffer, and its rows are `pitch` entries apart.
#define PRODUCT_ARGUMENTS                                                                     \
    __global real *restrict tile, ulong origin, uint pitch, uint accumulate, SHAPE_ARGUMENTS, \
    GATE_ARGUMENTS

// What a function that writes to the tile takes, and is given.
#define TILE_PARAMETERS __global real *tile, ulong origin, uint pitch, uint rows, uint columns
#define THIS_TILE tile, origin, pitch, rows, columns

#define VERDICT verdicts[stamp % VERDICTS]
#define BELOW_DIAGONAL(patch) (upper && patch.column + PATCH_COLUMNS <= upper * patch.row)
#define SKIPPED(patch) (BELOW_DIAGONAL(patch) || (verdicts && (VERDICT == stamp) != if_refused))

// Work-groups go down a band of this many patches before they move right, so that those which run
// together share their operands in the cache.
#define BAND ceil_div(2048, PATCH_ROWS)

typedef struct {
    uint product, left_block, right_block;  // positions in the stacks
    uint row, column;                       // of the patch's first entry
} Patch;

#define PATCH(number) find_patch(number, left_count, right_count, rows, columns)
#define THIS_PATCH PATCH(get_group_id(0))

INLINE Patch find_patch(uint number, uint left_count, uint right_count, uint rows, uint columns) {
    uint down = ceil_div(rows, PATCH_ROWS), across = ceil_div(columns, PATCH_COLUMNS);
    uint index = number % (down * across);
    uint band_top = index / (BAND * across) * BAND, in_band = index % (BAND * across);
    uint height = min(BAND, down - band_top);

    Patch patch;
    patch.product = number / (down * across);
    patch.left_block = left_count == 1 ? 0 : patch.product;
    patch.right_block = right_count == 1 ? 0 : patch.product;
    patch.row = (band_top + in_band % height) * PATCH_ROWS;
    patch.column = in_band / height * PATCH_COLUMNS;
    return patch;
}
