"""The transposition of a CSR matrix, and its product with a dense one."""
