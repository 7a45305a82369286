"""TFLite: one flatbuffer, which may carry metadata and packed files."""
