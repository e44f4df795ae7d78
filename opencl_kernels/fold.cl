// Folds the four real products of each complex entry into that entry.
//
//     real tile, 2·rows × 2·columns         complex tile, rows × columns
//             ┌ rr  ri ┐
//             └ ir  ii ┘              →      (rr − ii) + (ri + ir)·i
//
// Both tiles are dense and row-major, so a stack of tiles is simply a taller tile.

#include "common.cl"

typedef PASTE(REAL, 2) pair;

__kernel void fold(__global const pair *restrict real_tile, __global pair *restrict complex_tile,
                   ulong entries, uint columns) {
    ulong entry = get_global_id(0);
    if (entry >= entries) return;

    ulong at = 2 * entry - entry % columns;
    pair top = real_tile[at], bottom = real_tile[at + columns];
    complex_tile[entry] = (pair)(top.x - bottom.y, top.y + bottom.x);
}
