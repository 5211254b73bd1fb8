"""Finds a source's files, and yields the rows of each kind of file."""
