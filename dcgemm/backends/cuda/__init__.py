"""The back ends that run on an NVIDIA GPU, through CuPy."""
