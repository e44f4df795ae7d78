"""What hardware is: devices, their measured speeds, the table of kernels, and profile files."""
