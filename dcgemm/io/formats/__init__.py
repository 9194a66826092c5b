"""Sources for the kinds of operand other than Zarr arrays."""
