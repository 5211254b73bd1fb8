"""Generates tokens with a model in one process or on any layout."""
