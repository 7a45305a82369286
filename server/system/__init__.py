"""What the server needs of its host: limits, ports, credentials and the C allocator."""
