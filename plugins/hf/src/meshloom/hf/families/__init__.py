"""One module for each architecture. `llama.py` is the plainest, and most others derive from it."""
