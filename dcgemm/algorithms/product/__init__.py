"""The dense product: pad, product and combine tasks over a tiling of the result."""
