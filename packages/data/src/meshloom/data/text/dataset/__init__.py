"""Loads tokenized sources, and splits, orders and inspects their examples."""
