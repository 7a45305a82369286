"""Finds a detector's heads in a graph, by structure and whatever format the graph came from."""

from ssdserve.models.importers.heads.assembly import find_heads

__all__ = ["find_heads"]
