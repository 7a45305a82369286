"""What the readers of other formats share, to turn a graph into ONNX."""
