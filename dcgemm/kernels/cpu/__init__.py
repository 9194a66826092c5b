"""The CPU back end: kernels that Numba generates for the host."""
