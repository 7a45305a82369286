"""Convolutions and token products on the tensor cores, and depthwise layers."""
