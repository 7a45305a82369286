"""Decoded frames as the upright pictures that a detector takes, on the host or the GPU."""
