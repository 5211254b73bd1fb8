"""Small helpers that know nothing of training: the console, files, seeds and torch."""
