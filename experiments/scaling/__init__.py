"""Strong and weak scaling over MPI and Dask. Run `python -m experiments.scaling --help`."""
