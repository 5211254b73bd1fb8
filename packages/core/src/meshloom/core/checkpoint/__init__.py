"""Checkpoints, the run folder, and the checks on resuming."""
