"""The kernels: how each is built, launched, checked and timed."""
