"""From typed rows to token ids and labels, in worker processes and through the cache."""
