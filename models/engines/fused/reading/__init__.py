"""From an ONNX graph to layers. Operators that only move values leave no layer behind."""
