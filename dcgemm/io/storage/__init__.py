"""Keys and bytes in a folder, on S3 or in any other Zarr store."""
