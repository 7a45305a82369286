"""From decoded pictures to the network's input."""
