"""Readers that yield the rows of each kind of file."""
