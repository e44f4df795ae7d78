// The unit of the tensor-core kernels' panels: a *sheet* of SHEET_ROWS rows by 64 bytes of depth.
//
// A sheet is stored as the very image that the tensor cores read from shared memory, so one linear
// copy loads it. A row is four chunks of 16 bytes, permuted by PTX's 64-byte swizzle to spread them
// over the banks:
//
//     sheet[row][chunk ^ (row / 2 % 4)]
//
// A *shelf* is all the sheets of SHEET_ROWS rows of one block. Blocks are padded to whole shelves.

#define ROW_CHUNKS 4
#define SHEET_CHUNKS (SHEET_ROWS * ROW_CHUNKS)
#define SHEET_BYTES (SHEET_CHUNKS * 16)

// One tensor-core instruction takes a stretch of two chunks of depth.
#define STRETCHES (ROW_CHUNKS / 2)

INLINE uint chunk_offset(uint row, uint chunk) {
    return (row * ROW_CHUNKS + (chunk ^ (row / 2 % 4))) * 16;
}

// The number of the shelf that holds a row. Rows past the end alias those of the last.
INLINE ulong find_shelf(uint block, uint rows, uint row) {
    uint down = ceil_div(rows, SHEET_ROWS);
    return (ulong)block * down + min(row / SHEET_ROWS, down - 1);
}

// The chunk that a work-item of a prepare kernel writes, when each shelf is `along` sheets deep. A
// warp covers 8 rows of a sheet, which is whole memory sectors whichever way the block lies.
typedef struct {
    uint block, row, number;  // the last counts chunks along the row
    uint shelf, sheet, offset;
} Chunk;

INLINE Chunk find_chunk(uint rows, uint along) {
    uint sheet = get_global_id(0) / SHEET_CHUNKS, within = get_global_id(0) % SHEET_CHUNKS;
    uint down = ceil_div(rows, SHEET_ROWS);
    Chunk chunk;
    chunk.shelf = sheet / along;
    chunk.sheet = sheet % along;
    chunk.block = chunk.shelf / down;
    chunk.row = chunk.shelf % down * SHEET_ROWS + within / ROW_CHUNKS;
    chunk.number = chunk.sheet * ROW_CHUNKS + within % ROW_CHUNKS;
    chunk.offset = chunk_offset(within / ROW_CHUNKS, within % ROW_CHUNKS);
    return chunk;
}
