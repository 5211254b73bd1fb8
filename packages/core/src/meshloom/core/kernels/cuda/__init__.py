"""Kernels for NVIDIA's and AMD's GPUs: torch's own where it has one, and else ours in Triton."""
