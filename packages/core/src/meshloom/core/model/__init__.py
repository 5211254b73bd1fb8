"""Builds a model, shards it over the ranks, loads its weights and runs it."""
