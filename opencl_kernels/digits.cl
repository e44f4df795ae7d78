// tile (+)= left · rightᵀ in integers that wrap. It follows a file that defines `sum_planes`
// (planes.cl).
//
// An entry is written in base 256, with digits from −128 to 127 and a plane for each. There is room
// for REAL_BYTES of them, but only as many are made and multiplied as the block's range needs.

__kernel void prepare(UPLOAD_ARGUMENTS, __global char *restrict panel, uint digits) {
    uint sheets = plane_sheets(depth);
    Chunk chunk = find_chunk(rows, sheets);
    real run[CHUNK_DEPTH];
    READ_RUN(run, chunk.block, chunk.row, chunk.number * CHUNK_DEPTH, 0, 1);

    // Adding 128 to every digit makes them the plain bytes of a number.
    real halves = (real)0x8080808080808080UL;
    for (uint digit = 0; digit < digits; digit++) {
        uint bytes[CHUNK_DEPTH];
        UNROLL for (uint e = 0; e < CHUNK_DEPTH; e++)
            bytes[e] = ((run[e] + halves) ^ halves) >> 8 * digit;
        write_chunk(panel, chunk, sheets, REAL_BYTES, digit, bytes);
    }
}

// Takes `pairs` products of digits that have the same weight, from left digit `first` upward. Their
// sum fits 32 bits if there are at most four, and otherwise its higher bits wrap away.
__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void multiply(__global const char *restrict left, __global const char *restrict right,
              PRODUCT_ARGUMENTS, uint order, uint first, uint pairs) {
    Patch patch = THIS_PATCH;
    if (SKIPPED(patch)) return;
    uint item = get_local_id(0), sheets = plane_sheets(depth);
    left += first * sheets * SHEET_BYTES;
    right += (order - first) * sheets * SHEET_BYTES;
    Planes planes = find_planes(patch, left, right, rows, columns, sheets, REAL_BYTES, pairs);
    int sums[128];
    sum_planes(sums, &planes);

    EACH_QUAD(q) {
        real quad[4];
        UNROLL for (uint e = 0; e < 4; e++) quad[e] = (real)sums[4 * q + e] << 8 * order;
        write_quad(quad, THIS_TILE, patch.product, patch.row + quad_row(item, q),
                   patch.column + quad_column(item, q), accumulate);
    }
}
