"""Finds a detector's heads in a graph, whatever format the graph came from."""
