#include "depthwise.cuh"

// A depthwise layer that no convolution could take in. A thread owns one chunk of a strip of
// pixels; a row of blocks owns an image.
extern "C" __global__ void __launch_bounds__(THREADS)
    depthwise(const Inputs inputs, uint4* __restrict__ output, int images,
              const uint4* __restrict__ filters) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x;
  const Position at{int(blockIdx.y), int(index / (CHUNKS * OUT_WIDTH) * STRIP),
                    int(index / CHUNKS % OUT_WIDTH), int(index % CHUNKS)};
  admit_next_kernel();
  const Filter<CHUNKS> filter(filters + at.chunk);
  await_earlier_kernels();
  if (at.y >= OUT_HEIGHT) return;
  const int origin = at.image * (HEIGHT * WIDTH * UNFILTERED_PITCH) + SOURCE_CHUNK;
  filter_strip<WIDTH * UNFILTERED_PITCH, UNFILTERED_PITCH>(
      reinterpret_cast<const UNFILTERED_TYPE*>(inputs.at[0]), origin, filter, at, inputs, output);
}
