"""The parts of `experiments.peers`: the cases, the contestants and the stopwatch."""
