"""Kernels in C for fp32 on a CPU. Each has a twin in torch, for a machine without gcc."""
