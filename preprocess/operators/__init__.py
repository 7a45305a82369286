"""Resize, flip and Gaussian blur: kernels, launchers and their NumPy twins."""
