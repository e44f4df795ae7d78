"""The OpenCL engine, and the only package that imports pyopencl."""

import os

# A damaged entry in PoCL's cache aborts the process, which no caller could recover from.
os.environ.setdefault("POCL_KERNEL_CACHE", "0")

# pyopencl's own caches raise errors when they are damaged or read-only, and the drivers that matter
# keep their own. It reads this variable only as it is imported.
_was_set = "PYOPENCL_NO_CACHE" in os.environ
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
try:
    import pyopencl  # noqa: F401
finally:
    if not _was_set:
        del os.environ["PYOPENCL_NO_CACHE"]
