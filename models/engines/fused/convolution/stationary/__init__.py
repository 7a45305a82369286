"""A second convolution kernel, for sm_90, whose weights stay in shared memory."""
