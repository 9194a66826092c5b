"""Back ends on the GPU's int8 tensor cores: exact sums of samples, and products from residues."""
