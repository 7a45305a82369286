"""From a caller's sources to batches, and from batches back to results."""
