"""Any causal model of transformers that has no family, run through its own code."""
