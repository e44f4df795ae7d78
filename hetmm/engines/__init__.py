"""The things that multiply: BLAS and OpenCL devices, behind one protocol."""
