"""Reads operands and stores results. This is the only layer that imports Zarr."""
