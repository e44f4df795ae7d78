"""From a call's arguments to a `Product`: NumPy's rules, and block-wise access to the arrays."""
