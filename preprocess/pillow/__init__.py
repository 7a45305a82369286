"""Decoding on the host, for the CPU back end and for what the kernels do not take."""
