"""The values that every other layer uses: regions, array types, layouts and options."""
