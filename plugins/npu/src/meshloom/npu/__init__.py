"""Ascend NPUs as a meshloom accelerator."""
