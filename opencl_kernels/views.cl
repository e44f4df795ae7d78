// Included by leaves.cl: real or COMPLEX entries, views of a matrix, and squares of one.
//
// A work-group of GROUP_SIZE items handles a square of SIDE × SIDE entries at a time. An item has
// one COLUMN of it, and SHARE neighbouring rows.

#include "common.cl"

#define SYNC barrier(CLK_LOCAL_MEM_FENCE)
#define SYNC_GLOBAL barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void

#define ONE_BY_ONE _Pragma("nounroll")

// A CPU keeps long arrays in memory anyway, and would take many seconds to compile them unrolled.
#if ON_CPU
#define IN_REGISTERS ONE_BY_ONE
#define BY_EIGHTS ONE_BY_ONE
#define BY_FOURS ONE_BY_ONE
#else
#define IN_REGISTERS UNROLL
#define BY_EIGHTS _Pragma("unroll 8")
#define BY_FOURS _Pragma("unroll 4")
#endif

#define ITEM ((uint)get_local_id(0))
#define SHARE (SIDE * SIDE / GROUP_SIZE)
#define COLUMN (ITEM % SIDE)
#define ROW(s) (ITEM / SIDE * SHARE + (s))
#define EACH_SHARE(s) UNROLL for (uint s = 0; s < SHARE; s++)

// The rows that an item takes in turn, while its neighbours take the other columns.
#define NTH(s) (ITEM / SIDE + (s) * (GROUP_SIZE / SIDE))

// These run at least once. PoCL 3 compiles all that follows a barrier twice if that may be skipped.
#define EACH_STEP(i, start, stop, step) \
    ONE_BY_ONE for (uint i = (start), more = 1; more; more = (i += (step)) < (stop))
#define EACH_SQUARE(i, stop) EACH_STEP(i, 0, stop, SIDE)

#define MAX_EXPONENT (REAL_BYTES == 8 ? 1024 : 128)

// The words of `status`, each set if anything gives cause. kernels/leaves.py has the same order.
enum { ENTERED_NONFINITE, LEFT_NONFINITE, WAIT_EXPIRED };

// OpenCL lets a float32 quotient or root be 3 ulp off. One step of Newton's method mends that.
#if REAL_BYTES == 4
INLINE real over(real x, real y) { return x / y + fma(-(x / y), y, x) / y; }
INLINE real root(real x) { return sqrt(x) + fma(-sqrt(x), sqrt(x), x) / (2 * sqrt(x)); }
#else
INLINE real over(real x, real y) { return x / y; }
INLINE real root(real x) { return sqrt(x); }
#endif

#if COMPLEX

typedef PASTE(REAL, 2) entry;
typedef float2 narrow_entry;
#define widened PASTE(convert_, PASTE(REAL, 2))
#define narrowed convert_float2

INLINE entry from_real(real x) { return (entry)(x, (real)0); }
INLINE real real_part(entry x) { return x.x; }
INLINE entry conjugate(entry x) { return (entry)(x.x, -x.y); }
INLINE real size_of(entry x) { return fabs(x.x) + fabs(x.y); }
INLINE bool is_finite(entry x) { return isfinite(x.x) && isfinite(x.y); }
INLINE entry over_real(entry x, real y) { return (entry)(over(x.x, y), over(x.y, y)); }

// z − x·y
INLINE entry less(entry z, entry x, entry y) {
    return (entry)(z.x - x.x * y.x + x.y * y.y, z.y - x.x * y.y - x.y * y.x);
}

// Smith's method, which squares nothing, and so keeps the whole range.
INLINE entry quotient(entry x, entry y) {
    if (fabs(y.y) > fabs(y.x)) x = (entry)(x.y, -x.x), y = (entry)(y.y, -y.x);
    real ratio = over(y.y, y.x);
    return over_real((entry)(x.x + x.y * ratio, x.y - x.x * ratio), y.x + y.y * ratio);
}

#else

typedef real entry;
typedef float narrow_entry;
#define widened (real)
#define narrowed (float)

INLINE entry from_real(real x) { return x; }
INLINE real real_part(entry x) { return x; }
INLINE entry conjugate(entry x) { return x; }
INLINE real size_of(entry x) { return fabs(x); }
INLINE bool is_finite(entry x) { return isfinite(x); }
INLINE entry over_real(entry x, real y) { return over(x, y); }
INLINE entry less(entry z, entry x, entry y) { return z - x * y; }
INLINE entry quotient(entry x, entry y) { return over(x, y); }

#endif

#define ZERO from_real(0)
#define ONE from_real(1)

INLINE entry times(entry x, entry y) { return less(ZERO, -x, y); }
INLINE real square_of(entry x) { return real_part(times(conjugate(x), x)); }

// x / y from the reciprocal of y, which is quicker, with a step that mends the reciprocal's error.
INLINE entry quotient_by(entry x, entry y, entry reciprocal) {
    entry rough = times(x, reciprocal);
    return less(rough, -less(x, rough, y), reciprocal);
}

// Entry (i, j) is `down · i + across · j` from the first, and so a view may be transposed, or run
// backwards. Only those that are never written may be `conjugated`.
typedef struct {
    __global entry *first;
    int down, across;
    uint rows, columns, conjugated;
} View;

#define VIEW_ARGUMENTS(a)                                                              \
    __global entry *a##_buffer, ulong a##_origin, int a##_down, int a##_across,        \
    uint a##_rows, uint a##_columns, uint a##_conjugated
#define DECLARE_VIEW(a) \
    View a = {a##_buffer + a##_origin, a##_down, a##_across, a##_rows, a##_columns, a##_conjugated}
#define AT(a, i, j) a.first[(long)(i) * a.down + (long)(j) * a.across]

// Outside its view, an entry reads as zero and is not written.
INLINE entry get(View a, uint i, uint j) {
    entry x = i < a.rows && j < a.columns ? AT(a, i, j) : ZERO;
    return a.conjugated ? conjugate(x) : x;
}

INLINE void put(View a, uint i, uint j, entry x) {
    if (i < a.rows && j < a.columns) AT(a, i, j) = x;
}

// Its rows are padded, so that a column too is spread over the banks of local memory.
typedef struct {
    entry at[SIDE][SIDE + 1];
} Square;

// `fetch` reads the square at (top, left), and `publish` puts that in local memory. Neighbouring
// items take neighbours in memory, whichever way the view lies.
INLINE bool by_rows(View a) { return a.across == 1 || a.across == -1; }

INLINE void fetch(entry share[SHARE], View a, uint top, uint left) {
    bool rows = by_rows(a);
    EACH_SHARE(s)
        share[s] = get(a, top + (rows ? ROW(s) : COLUMN), left + (rows ? COLUMN : ROW(s)));
}

INLINE void publish(entry share[SHARE], View a, __local Square *to) {
    bool rows = by_rows(a);
    EACH_SHARE(s) to->at[rows ? ROW(s) : COLUMN][rows ? COLUMN : ROW(s)] = share[s];
}

// The square of c − a·b at (top, left), where the product has `depth` terms. It uses two squares.
INLINE void remainder_of(entry own[SHARE], View c, View a, View b, uint top, uint left, uint depth,
                         __local Square *squares) {
    entry from_a[SHARE], from_b[SHARE];
    a.columns = b.rows = depth;
    EACH_SHARE(s) own[s] = get(c, top + ROW(s), left + COLUMN);
    fetch(from_a, a, top, 0);
    fetch(from_b, b, 0, left);
    EACH_SQUARE(l, depth) {
        publish(from_a, a, squares);
        publish(from_b, b, squares + 1);
        SYNC;
        fetch(from_a, a, top, l + SIDE);
        fetch(from_b, b, l + SIDE, left);
        entry sums[SHARE];
        EACH_SHARE(s) sums[s] = ZERO;
        BY_EIGHTS for (uint e = 0; e < SIDE; e++) EACH_SHARE(s)
            sums[s] = less(sums[s], squares[0].at[ROW(s)][e], squares[1].at[e][COLUMN]);
        EACH_SHARE(s) own[s] += sums[s];
        SYNC;
    }
}
