"""Quantized Mixture-of-Experts for JAX."""
