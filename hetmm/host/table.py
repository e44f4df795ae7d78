"""The layout of the table of int64 at which the copying threads meet.

Its rows are the header, one for each helper, and then the channels. A channel is a queue of jobs
that one engine posts: a row of its own, then a ring of JOBS rows. Helpers claim a job's pieces with
one atomic step each. One that finds nothing for a while sleeps on its lock until a job wakes it.
"""

# COPY writes past the cache. CONVERT is never posted: its caller does it, and will read the result.
# TRANSPOSE copies from a source whose columns are contiguous. MIRROR copies the upper triangle of a
# square to both of the target's. BLEND makes the target alpha·source + beta·target, in floats.
# None of these three scans. GATHER and SCATTER are as COPY, but the planes of the source, or of the
# target, lie at the OFFSETS from its first.
COPY, SCAN, TOUCH, CONVERT, TRANSPOSE, MIRROR, BLEND, GATHER, SCATTER = range(9)
TRANSPOSED_BYTES, SQUARE = (1, 2, 4, 8, 16), 8

# The symbols of the loops over one line, by the types of source and target.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_COPIES = [(name, name) for name in ("float16", "float32", "float64", "bool", *_INTEGERS)]
_CONVERSIONS = [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float16")]
LOOPS = {pair: "_to_".join(pair) for pair in _COPIES + _CONVERSIONS}

ROW_BYTES = 256
FIRST_HELPER, FIRST_CHANNEL = 1, 32
JOBS = 64
CHANNEL_BYTES = (1 + JOBS) * ROW_BYTES

# Columns of the header, of a helper's row, of a channel's and of a job's. Those that different
# threads write are a cache line apart.
STOP, HELPERS, ENGINES, ACQUIRE, RELEASE, YIELD, PATIENCE = range(7)
ASLEEP, LOCK = range(2)
POSTED, OPEN, DONE = 0, 1, 8
UNCLAIMED = 0
UNFINISHED, LEAST, GREATEST = range(8, 11)
ALPHA, BETA = range(1, 3)  # as float64
OFFSETS = ALPHA  # the address of one int64 for each plane
OPERATION, LOOP, PIECE_BYTES, TOTAL_BYTES, LINES, LINE_BYTES = range(16, 22)
SOURCE, SOURCE_PLANE, SOURCE_LINE, TARGET, TARGET_PLANE, TARGET_LINE = range(22, 28)
SOURCE_ITEM, TARGET_ITEM = range(28, 30)  # in bytes. A job's other sizes are the target's
SOURCE_ENTRY = 30  # the bytes from one entry of a line to the next

WORD = 0xFFFFFFFF
