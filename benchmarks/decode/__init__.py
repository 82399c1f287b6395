"""A whole model on a CPU, in jmoe and in llama.cpp."""
