"""A module a suite of `ssdserve bench`, each with a `run` that yields its rows."""
