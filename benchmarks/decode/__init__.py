"""A whole model decoding on a CPU, in jmoe and in transformers."""
