#include "depthwise.cuh"

// A depthwise layer that no convolution could take in. A thread owns one chunk of a strip of
// pixels; a row of blocks owns an image.
extern "C" __global__ void __launch_bounds__(THREADS)
    depthwise(const uint4* __restrict__ input, const uint4* __restrict__ filters,
              uint4* __restrict__ output) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const int chunk = index % CHUNKS, x = index / CHUNKS % DW_WIDTH;
  const int top = index / (CHUNKS * DW_WIDTH) * STRIP;
  if (top >= DW_HEIGHT) return;

  Chunk filter[FILTER_CHUNKS];
#pragma unroll
  for (int tap = 0; tap < FILTER_CHUNKS; ++tap) filter[tap].bits = filters[tap * CHUNKS + chunk];
  filter_strip<WIDTH * CHUNKS, CHUNKS>(
      input, blockIdx.y * (HEIGHT * WIDTH * CHUNKS) + chunk, filter, top, x,
      output + blockIdx.y * (DW_HEIGHT * DW_WIDTH * CHUNKS) + chunk);
}
