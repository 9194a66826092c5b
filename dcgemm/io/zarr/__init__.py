"""Zarr arrays as sources and sinks, with their metadata, codecs and groups."""
