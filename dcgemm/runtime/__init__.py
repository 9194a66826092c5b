"""Runs a plan on Dask."""
