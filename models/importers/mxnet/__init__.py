"""MXNet: a `.params` file of weights, and its symbol in JSON."""
