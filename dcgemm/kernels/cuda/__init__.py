"""The back end for NVIDIA GPUs. docs/gpu.md describes the method."""
