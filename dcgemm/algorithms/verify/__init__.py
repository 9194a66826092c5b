"""Checks a product with random probes."""
