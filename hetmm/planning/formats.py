"""The kernels' names, and the device memory that each needs for a block."""

from __future__ import annotations

PORTABLE = "portable"
MMA_F64 = "mma-f64"
MMA_BF16X6 = "mma-bf16x6"
WGMMA_BF16X6 = "wgmma-bf16x6"
WGMMA_F16X3 = "wgmma-f16x3"
KERNELS = (PORTABLE, MMA_F64, MMA_BF16X6, WGMMA_BF16X6, WGMMA_F16X3)

STRIP = 16
"""The strip format pads both rows and depth to a multiple of this."""

SLAB_ROWS = 128
SLAB_DEPTH = 32
"""The sliced formats pad a block to whole slabs of this shape."""

SLICES = {MMA_BF16X6: 3, WGMMA_BF16X6: 3, WGMMA_F16X3: 2}
"""The 16-bit slices into which a kernel cuts each float32."""

ROW_MAXIMUM_BYTES = 4
"""The float16 format also keeps the largest magnitude of each row."""


def panel_bytes(kernel: str, real_bytes: int, rows: int, depth: int) -> int:
    """The size of one prepared block of `rows` real rows. No format is smaller than `PORTABLE`'s.

    >>> panel_bytes(PORTABLE, 4, rows=30, depth=10)
    2048
    """
    if kernel in (PORTABLE, MMA_F64):
        return round_up(rows, STRIP) * round_up(depth, STRIP) * real_bytes
    row_bytes = 2 * SLICES[kernel] * round_up(depth, SLAB_DEPTH)
    if kernel == WGMMA_F16X3:
        row_bytes += ROW_MAXIMUM_BYTES
    return round_up(rows, SLAB_ROWS) * row_bytes


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
