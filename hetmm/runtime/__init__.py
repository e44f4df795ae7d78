"""Runs a plan on engines: balancing, retry, cancellation, report and trace."""
