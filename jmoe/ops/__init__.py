"""`grouped_matmul` and `run_experts` over any backend: chunking, `vmap`, gradients and checks."""
