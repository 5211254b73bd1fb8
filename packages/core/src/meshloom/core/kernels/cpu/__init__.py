"""Kernels for the CPU. Each one in C has a reference implementation in torch."""
