"""The host's engine."""
