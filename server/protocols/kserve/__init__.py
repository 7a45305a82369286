"""The Open Inference Protocol (KServe v2), as far as its gRPC and REST forms are alike."""
