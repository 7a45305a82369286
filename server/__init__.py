"""The pipeline, and the processes that serve it."""
