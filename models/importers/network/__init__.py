"""From the network that a reader gives to the one that a bundle holds."""
