"""The trainer's `files` data source and `meshloom data`. Only this folder imports core."""
