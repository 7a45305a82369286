"""Our own network engine: a bundle's ONNX graph compiled to fused tensor-core kernels."""
