"""What runs a bundle's network: ONNX Runtime on the CPU, and two engines on the GPU."""
