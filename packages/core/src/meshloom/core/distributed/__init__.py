"""Ranks and their process groups, and each kind of parallelism."""
