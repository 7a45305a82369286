"""Makes an int8 bundle of a float one, on the CPU. The entry point is `quantise.quantise`."""
