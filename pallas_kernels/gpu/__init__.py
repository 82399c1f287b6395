"""Mosaic GPU kernels."""
