"""Cores, ports and the C allocator."""
