"""Bundles, importers, the catalogue, network runners and the multibox kernel."""
