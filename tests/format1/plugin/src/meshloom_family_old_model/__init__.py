"""The model family `old_model` for meshloom."""
