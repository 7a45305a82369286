"""The decoder cache."""
