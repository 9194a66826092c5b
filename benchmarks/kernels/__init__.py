"""One core, in memory, beside the BLAS."""
