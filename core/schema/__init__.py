"""What several stages must agree on: what a model expects, and the row of a detection."""
