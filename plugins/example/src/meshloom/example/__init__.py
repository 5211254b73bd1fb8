"""The model family `example` for meshloom."""
