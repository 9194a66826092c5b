"""CUDA kernels and cuBLAS calls, each with the Python that launches it."""
