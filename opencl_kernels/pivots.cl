// Included by leaves.cl: LU of a leaf of at most SIDE columns, with LAPACK's partial pivoting.
//
// A work-item has one row of the leaf. Rows stay where they are, for `interchange` to move later,
// and a row's `place` is where LAPACK would have put it by now. For each column, every row that is
// still free makes a *bid*, and the best is the pivot. The leaf begins at row `first` of its
// matrix, and `pivots` counts the matrix's rows from 0.

// The greatest wins, word by word: the bits of the entry's size, high then low; and the complement
// of its place, so that the first of equals wins. The last word says who made it.
typedef uint4 Bid;
#define NO_BID ((Bid)(0))

INLINE Bid bid_of(entry x, uint place, uint bidder) {
#if REAL_BYTES == 8
    ulong size = as_ulong(size_of(x));
    return (Bid)((uint)(size >> 32), (uint)size, ~place, bidder);
#else
    return (Bid)(as_uint(size_of(x)), 0, ~place, bidder);
#endif
}

INLINE Bid better(Bid p, Bid q) {
    return (q.x != p.x ? q.x > p.x : q.y != p.y ? q.y > p.y : q.z > p.z) ? q : p;
}

// Every item learns the best of the group's bids. A barrier must pass before `bids` is used again.
#if CAPABILITY >= 80

INLINE uint warp_max(uint x) {
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(x));
    return x;
}

INLINE Bid best_of_warp(Bid bid) {
    uint x = warp_max(bid.x), y = warp_max(bid.x == x ? bid.y : 0);
    uint z = warp_max(bid.x == x && bid.y == y ? bid.z : 0);
    return (Bid)(x, y, z, warp_max(bid.z == z ? bid.w : 0));
}

INLINE Bid best_of_group(Bid bid, __local Bid *bids) {
    bid = best_of_warp(bid);
    if (ITEM % 32 == 0) bids[ITEM / 32] = bid;
    SYNC;
    return best_of_warp(bids[ITEM % (GROUP_SIZE / 32)]);
}

#else

INLINE Bid best_of_group(Bid bid, __local Bid *bids) {
    bids[ITEM] = bid;
    SYNC;
    if (ITEM < 16) {
        for (uint i = ITEM + 16; i < GROUP_SIZE; i += 16) bid = better(bid, bids[i]);
        bids[ITEM] = bid;
    }
    SYNC;
    for (uint i = 0; i < 16; i++) bid = better(bid, bids[i]);
    return bid;
}

#endif

INLINE uint place_after(uint place, uint j, uint won) {
    return place == won ? j : place == j ? won : place;
}

// The form for any device: launch j eliminates column j − 1, and bids for column j. The global
// offset is j, so that all the launches have the same arguments.
KERNEL pivot_step(VIEW_ARGUMENTS(a), __global uint *pivots, uint first, __global uint *places,
                  __global Bid *bids) {
    DECLARE_VIEW(a);
    __local Bid before[GROUP_SIZE], after[GROUP_SIZE];
    __local entry factors[GROUP_SIZE];
    uint j = get_global_offset(0), groups = get_num_groups(0);
    uint top = get_group_id(0) * GROUP_SIZE, row = top + ITEM;

    Bid won = NO_BID;
    for (uint group = ITEM; j && group < groups; group += GROUP_SIZE)
        won = better(won, bids[(j - 1) % 2 * groups + group]);
    won = best_of_group(won, before);

    uint place = row;
    entry factor = ZERO;
    if (j && row < a.rows) {
        if (row == won.w) pivots[first + j - 1] = first + ~won.z;
        place = place_after(places[row], j - 1, ~won.z);
        if (place >= j && (won.x || won.y))
            AT(a, row, j - 1) = factor = quotient(AT(a, row, j - 1), AT(a, won.w, j - 1));
    }
    if (row < a.rows) places[row] = place;
    factors[ITEM] = factor;
    SYNC;

    // Here an item has a column, so that rows are read whole. The pivot's row has no factor.
    if (j && COLUMN >= j && COLUMN < a.columns) {
        entry above = AT(a, won.w, COLUMN), x[SIDE];
        IN_REGISTERS for (uint s = 0; s < SIDE; s++) x[s] = get(a, top + NTH(s), COLUMN);
        IN_REGISTERS for (uint s = 0; s < SIDE; s++)
            if (size_of(factors[NTH(s)]) != 0)
                AT(a, top + NTH(s), COLUMN) = less(x[s], factors[NTH(s)], above);
    }
    SYNC_GLOBAL;

    bool bidding = row < a.rows && j < a.columns && place >= j;
    Bid bid = best_of_group(bidding ? bid_of(AT(a, row, j), place, row) : NO_BID, after);
    if (!ITEM) bids[j % 2 * groups + get_group_id(0)] = bid;
}

// The form in one launch. Groups trade their bids, and then the winning row, through `posts`. A
// post is one word beside the stamp of its column, written at once, so that no fence is needed. A
// group cannot get two columns ahead of another, so two sets of posts are enough:
//
//     posts[j % 2]:   3 words of each group's bid, word by word;  then each group's best row
//
// OpenCL does not promise that groups run at the same time. So a wait ends after `patience` looks,
// and says so in `status`. The results are then wrong, but every access stays in bounds.

#define BID_WORDS 3
#define ENTRY_WORDS (REAL_BYTES / 4 * (1 + COMPLEX))
#define ROW_WORDS (SIDE * ENTRY_WORDS)

typedef union {
    entry entries[SIDE];
    uint words[ROW_WORDS];
} Row;

INLINE bool gives_up(uint looks, uint patience, __global volatile uint *status) {
    if (looks >= patience) atomic_or(status + WAIT_EXPIRED, 1);
    return looks >= patience || (looks % 16 == 15 && status[WAIT_EXPIRED]);
}

KERNEL pivot_leaf(VIEW_ARGUMENTS(a), __global uint *pivots, uint first,
                  __global volatile ulong *posts, uint stamp, uint patience,
                  __global volatile uint *status) {
    DECLARE_VIEW(a);
    __local Bid before[GROUP_SIZE], after[GROUP_SIZE];
    __local Row offered, above;
    uint group = get_group_id(0), groups = get_num_groups(0), row = get_global_id(0), place = row;

    // The row turns by one entry for each column, so that the present one is always x[0].
    entry x[SIDE];
    IN_REGISTERS for (uint c = 0; c < SIDE; c++) x[c] = get(a, row, c);
    for (uint j = 0; j < a.columns; j++) {
        __global volatile ulong *bids = posts + j % 2 * groups * (BID_WORDS + ROW_WORDS);
        __global volatile ulong *rows = bids + groups * BID_WORDS;
        ulong stamped = (ulong)(stamp + j) << 32;

        Bid bid = row < a.rows && place >= j ? bid_of(x[0], place, 0) : NO_BID;
        bid = best_of_group(bid, before);
        if (ITEM < BID_WORDS)
            bids[ITEM * groups + group] = stamped | (ITEM == 0 ? bid.x : ITEM == 1 ? bid.y : bid.z);
        if (place == ~bid.z) IN_REGISTERS for (uint c = 0; c < SIDE; c++) offered.entries[c] = x[c];
        SYNC_GLOBAL;
        if (ITEM < ROW_WORDS) rows[group * ROW_WORDS + ITEM] = stamped | offered.words[ITEM];

        bid = NO_BID;
        for (uint looks = 0; ITEM < groups; looks++) {
            ulong p = bids[ITEM] ^ stamped, q = bids[groups + ITEM] ^ stamped;
            ulong r = bids[2 * groups + ITEM] ^ stamped;
            bool posted = !((p | q | r) >> 32);
            if (posted) bid = (Bid)((uint)p, (uint)q, (uint)r, ITEM);
            if (posted || gives_up(looks, patience, status)) break;
        }
        bid = best_of_group(bid, after);
        for (uint looks = 0; ITEM < ROW_WORDS; looks++) {
            ulong word = rows[bid.w * ROW_WORDS + ITEM] ^ stamped;
            above.words[ITEM] = ITEM / ENTRY_WORDS + j < SIDE ? (uint)word : 0;
            if (!(word >> 32) || gives_up(looks, patience, status)) break;
        }
        SYNC;

        uint won = min(~bid.z, a.rows - 1);
        if (!row) pivots[first + j] = first + won;
        place = place_after(place, j, won);
        bool eliminated = place > j && (bid.x || bid.y);
        entry done = eliminated ? quotient(x[0], above.entries[0]) : x[0];
        entry factor = eliminated ? done : ZERO;
        IN_REGISTERS for (uint c = 1; c < SIDE; c++)
            x[c - 1] = less(x[c], factor, above.entries[c]);
        x[SIDE - 1] = done;
    }
    IN_REGISTERS for (uint c = 0; c < SIDE; c++) put(a, row, (c + a.columns) % SIDE, x[c]);
}

// Makes the interchanges from `start` to `stop` in turn, or undoes them if `backward`. The view has
// all its matrix's rows. A group has SIDE columns, and takes SIDE interchanges at a time: it
// follows each row that they name to where it ends, and then moves all of those at once.
KERNEL interchange(VIEW_ARGUMENTS(a), __global const uint *pivots, uint start, uint stop,
                   uint backward) {
    DECLARE_VIEW(a);
    __local uint named[2 * SIDE], ends[2 * SIDE];
    uint column = get_group_id(0) * SIDE + COLUMN;
    for (uint done = 0; done < stop - start; done += SIDE) {
        if (ITEM < 2 * SIDE) {
            uint count = done + ITEM / 2, row = backward ? stop - 1 - count : start + count;
            named[ITEM] = count >= stop - start ? a.rows : ITEM % 2 ? pivots[row] : row;
        }
        SYNC;
        entry moved[2 * SHARE];
        IN_REGISTERS for (uint s = 0; s < 2 * SHARE; s++) moved[s] = get(a, named[NTH(s)], column);
        if (ITEM < 2 * SIDE) {
            uint row = named[ITEM], end = row;
            bool repeated = false;
            IN_REGISTERS for (uint e = 0; e < 2 * SIDE; e += 2) {
                uint p = named[e], q = named[e + 1];
                repeated |= (e < ITEM && p == row) || (e + 1 < ITEM && q == row);
                end = place_after(end, p, q);
            }
            ends[ITEM] = repeated || end == row ? a.rows : end;
        }
        SYNC_GLOBAL;
        IN_REGISTERS for (uint s = 0; s < 2 * SHARE; s++) put(a, ends[NTH(s)], column, moved[s]);
        SYNC_GLOBAL;
    }
}
