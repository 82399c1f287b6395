"""Pallas kernels for grouped matmuls on packed weights: arrays in, arrays out."""
