"""Kernels and jobs on a GPU."""
