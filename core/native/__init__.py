"""The C loops that run once an image, and how they are loaded."""
