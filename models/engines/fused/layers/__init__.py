"""The other kinds of layer. Each is a Python file, with its launcher, and a kernel."""
