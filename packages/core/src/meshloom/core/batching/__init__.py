"""Packs a global batch into micro-batches without padding, and with shared prefixes once."""
