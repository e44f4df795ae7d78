"""The OpenCL engine, and the only package that imports pyopencl."""

from hetmm.engines.opencl import driver_caches

driver_caches.disarm()
