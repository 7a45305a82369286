"""Finding and fetching photos."""
