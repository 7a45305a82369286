"""Getting a GPU, loading kernels and sharing out device memory. Importing it loads no CuPy."""
