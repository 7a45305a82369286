"""ONNX Runtime on the GPU, for the networks that the fused engine does not cover."""
