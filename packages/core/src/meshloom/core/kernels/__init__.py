"""Fused operations and attention. Code for one kind of device has a folder of its own."""
