"""Huffman JPEG on the GPU, sequential and progressive, equal to libjpeg-turbo in every pixel."""
