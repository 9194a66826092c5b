"""Where operands come from and results go. The only importer of Zarr."""
