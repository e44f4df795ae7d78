"""Ordinary programs. Each has `inputs(scale)` and `compute(*inputs)`, and runs with `python -m`."""
