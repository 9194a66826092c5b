"""Back ends on the processor's integer dot products: exact sums of samples, and products from residues."""
