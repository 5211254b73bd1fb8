"""Quantised blocks of weights, to and from their bytes."""
