"""Class names: reading them from files, and fitting them to a model's score columns."""
