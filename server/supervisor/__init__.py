"""Starts the front ends and workers, and replaces those that die."""
