"""Sweeps of the scheduler's thresholds, and checks of the cost model that replaces them."""
