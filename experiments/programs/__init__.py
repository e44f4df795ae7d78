"""Unedited NumPy, SciPy and scikit-learn programs, timed with and without hetmm."""
