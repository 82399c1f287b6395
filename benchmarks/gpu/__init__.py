"""Conformance, ceilings, and jmoe beside its peers, on one GPU."""
