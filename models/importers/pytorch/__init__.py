"""Sources that PyTorch has to load. Only an import of one of them imports torch."""
