"""The backends for NVIDIA GPUs. They share one layout and one kernel."""
