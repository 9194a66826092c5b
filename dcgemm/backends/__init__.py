"""Arithmetic on arrays. A back end knows nothing of storage or of Dask."""
