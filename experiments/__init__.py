"""Timing scripts. Run them from the repository's root, as `python -m experiments.NAME`."""
