"""Plans a product from sizes alone. Nothing here does I/O or reads the environment."""
