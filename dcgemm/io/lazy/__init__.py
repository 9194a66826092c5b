"""Dask and xarray arrays: read in place where they only show a stored array, and otherwise staged."""
