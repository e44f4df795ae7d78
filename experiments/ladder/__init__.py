"""The ladder from three nested loops to hetmm, one idea a rung. See docs/ladder.md."""
