"""The `ssdserve` command."""
