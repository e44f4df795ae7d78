"""hetmm beside the other ways to multiply host matrices. Run `python -m experiments.peers`."""
