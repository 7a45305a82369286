"""Cameras and video files in, tracked objects out."""
