"""The back ends that run Numba kernels on the processor."""
