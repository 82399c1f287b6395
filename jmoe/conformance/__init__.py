"""The conformance suite: what every backend keeps, checked against a float64 reference."""

from jmoe.conformance.suite import FORMATS, GROUPS, Result, Suite, check_backend

__all__ = ["FORMATS", "GROUPS", "Result", "Suite", "check_backend"]
