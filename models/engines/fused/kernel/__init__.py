"""What every kernel shares: its launch, its formula and its store."""
