"""Expert, tensor and data parallelism, written once above the backends."""
