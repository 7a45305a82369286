"""Caffe: a `.caffemodel` of weights, and the `.prototxt` of its deploy graph."""
