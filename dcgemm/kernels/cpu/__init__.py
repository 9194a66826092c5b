"""The CPU back end: 4M kernels that Numba generates for the host."""
