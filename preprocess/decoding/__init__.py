"""Image files to arrays, as a library: `decode` and `decode_cpu`."""
