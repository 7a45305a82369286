"""Bytes to network input: JPEG decoding, resize, flip, blur and the decoder cache."""
