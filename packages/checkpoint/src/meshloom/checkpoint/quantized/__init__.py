"""Quantised Hugging Face models, read as plain ones."""
