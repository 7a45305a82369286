"""Detection transformers, which give a box and class scores for each of a few hundred queries."""
