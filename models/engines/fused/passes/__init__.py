"""Rewrites of a list of layers that save kernels or memory traffic."""
