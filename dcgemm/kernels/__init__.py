"""The arithmetic: arrays in, arrays out, behind one protocol."""
