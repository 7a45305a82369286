"""From the raw heads of an SSD to its detections, on the CPU and on the GPU."""
