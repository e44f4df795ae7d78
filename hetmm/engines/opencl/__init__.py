"""The OpenCL engine, and the only package that imports pyopencl."""
