"""Sequential Huffman JPEG on the GPU, equal to libjpeg-turbo in every pixel."""
