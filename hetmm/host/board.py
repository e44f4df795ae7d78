"""The layout of the board, a table of int64 at which the crew's threads meet.

A thread posts a job in a row of its own and starts on the job's pieces; helpers claim the others
with one atomic step each. A helper that finds nothing for a while sleeps on its own lock until the
next job wakes it.
"""

COPY, SCAN, TOUCH = range(3)

# Rows: the header, the jobs, the helpers. A helper serves the first job that waits.
# Packing comes first, since a device may be starving for it; the others fill its gaps.
HEADER = 0
PACKING_ROWS, UNPACKING_ROWS, BACKGROUND_ROWS = range(1, 17), range(17, 25), range(25, 26)
FIRST_JOB, FIRST_HELPER = PACKING_ROWS.start, BACKGROUND_ROWS.stop
ROW_LENGTH = 32

# Columns of the header, of a helper's row and of a job's.
STOP, ROWS, ACQUIRE, RELEASE, YIELD = range(5)
ASLEEP, LOCK = range(2)
UNCLAIMED = 0
UNFINISHED, LEAST, GREATEST = range(8, 11)
OPERATION, MASK, PIECE_BYTES, TOTAL_BYTES, LINES, LINE_BYTES = range(16, 22)
SOURCE, SOURCE_PLANE, SOURCE_LINE, TARGET, TARGET_PLANE, TARGET_LINE = range(22, 28)

WORD = 0xFFFFFFFF
