// Included by the formats that scale each row by its own power of two. Their panels begin with a
// `Scale` for each padded row of each block, which `survey` writes.
//
//     float32    the row's largest magnitude becomes just under 2^15, to fit float16
//     float64    the row's 2-norm becomes just under NORM_LIMIT, so that no sum of products wraps

typedef struct {
    int shift;
    // The rest is for guard.cl.
    float gain;  // takes the shifted row's root mean square to WITNESS_MEAN
    float need;  // 0 for a row of zeros, infinite for one that must be refused, and otherwise 1
    float unit;  // what 1 stands for in its witness, if the row is large whole numbers; or infinite
} Scale;

#define WITNESS_MEAN 64

INLINE ulong scales_bytes(uint count, uint rows) {
    return (ulong)count * ceil_div(rows, SHEET_ROWS) * SHEET_ROWS * sizeof(Scale);
}

INLINE __global const Scale *find_scale(__global const char *scales, uint block, uint rows,
                                        uint row) {
    return (__global const Scale *)scales + find_shelf(block, rows, row) * SHEET_ROWS +
           row % SHEET_ROWS;
}

#ifdef SURVEYS

#define SURVEY_ROWS 8
#define SURVEY_LANES 32
#define SURVEY_RUN 8

// Magnitudes order as their bits do, with inf and NaN above the rest.
#if REAL_BYTES == 8
typedef ulong bits;
#define as_bits as_ulong
#define as_real as_double
#else
typedef uint bits;
#define as_bits as_uint
#define as_real as_float
#endif

// `norm` is that of the row over 2^exponent, which has a largest magnitude from 1 to 2.
INLINE Scale scale_of(int exponent, float norm, bool whole, uint depth) {
    Scale scale = {0, 0, 1, INFINITY};
    float mean = norm / sqrt((float)depth);
#if REAL_BYTES == 8
    int top = ilogb(NORM_LIMIT / norm);
    // Whole numbers this large would lose bits, yet the sums of their products might be exact.
    if (whole && top < exponent && exponent - top <= 3) scale.need = INFINITY;
#else
    int top = 14;
    // Only whole numbers above 2^11 have a second slice.
    if (whole && exponent >= 11) scale.unit = ldexp(mean / WITNESS_MEAN, exponent);
#endif
    scale.shift = top - exponent;
    scale.gain = ldexp(WITNESS_MEAN / mean, -top);
    return scale;
}

// Each row is shared by SURVEY_LANES work-items, which sum in the same order however it lies.
__kernel __attribute__((reqd_work_group_size(SURVEY_ROWS * SURVEY_LANES, 1, 1)))
void survey(UPLOAD_ARGUMENTS, __global char *restrict panel, ulong start) {
    __local bits maxima[SURVEY_ROWS][SURVEY_LANES];
    __local float squares[SURVEY_ROWS][SURVEY_LANES];
    __local uchar fractions[SURVEY_ROWS][SURVEY_LANES];
    uint item = get_local_id(0), padded_rows = ceil_div(rows, SHEET_ROWS) * SHEET_ROWS;
    uint mine = rows_first ? item / SURVEY_LANES : item % SURVEY_ROWS;
    uint lane = rows_first ? item % SURVEY_LANES : item / SURVEY_ROWS;
    ulong index = get_group_id(0) * SURVEY_ROWS + mine;
    uint block = index / padded_rows, row = index % padded_rows;

    real run[SURVEY_RUN];
    bits largest = 0;
    for (uint l = lane; l < depth; l += SURVEY_RUN * SURVEY_LANES) {
        READ_RUN(run, block, row, l, 0, SURVEY_LANES);
        UNROLL for (uint e = 0; e < SURVEY_RUN; e++) largest = max(largest, as_bits(run[e]) << 1);
    }
    maxima[mine][lane] = largest >> 1;
    barrier(CLK_LOCAL_MEM_FENCE);
    largest = 0;
    for (uint other = 0; other < SURVEY_LANES; other++) largest = max(largest, maxima[mine][other]);

    bool ordinary = largest && isfinite(as_real(largest)), fraction = false;
    int exponent = ordinary ? ilogb(as_real(largest)) : 0;
    float sum = 0;
    for (uint l = lane; l < depth; l += SURVEY_RUN * SURVEY_LANES) {
        READ_RUN(run, block, row, l, 0, SURVEY_LANES);
        UNROLL for (uint e = 0; e < SURVEY_RUN; e++) {
            float x = shifted(run[e], -exponent);
            sum += x * x;
            fraction = fraction || run[e] != rint(run[e]);
        }
    }
    squares[mine][lane] = sum;
    fractions[mine][lane] = fraction;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane) return;

    for (uint other = 1; other < SURVEY_LANES; other++) {
        sum += squares[mine][other];
        fraction |= fractions[mine][other];
    }
    Scale special = {0, 0, largest ? INFINITY : 0, INFINITY};
    ((__global Scale *)(panel + start))[index] =
        ordinary ? scale_of(exponent, sqrt(sum), !fraction, depth) : special;
}

#endif
