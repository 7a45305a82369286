#include "../kernel/output.cuh"

// A formula alone. TEAM threads own a pixel and take turns over its chunks. A row of blocks owns
// an image. Threads past its end take part in the last pixel's reductions, and store nothing.
extern "C" __global__ void __launch_bounds__(THREADS)
    map(const Inputs inputs, uint4* __restrict__ output, int images) {
  constexpr unsigned PIXELS = OUT_HEIGHT * OUT_WIDTH, TURNS = ceil_div(CHUNKS, TEAM);
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, pixel = min(index / TEAM, PIXELS - 1);
  const int image = blockIdx.y, y = pixel / OUT_WIDTH, x = pixel % OUT_WIDTH;
  admit_next_kernel();
  await_earlier_kernels();
  const auto chunk_of = PIXEL_OF(image, y, x);
#pragma unroll 8
  for (int turn = 0; turn < TURNS; ++turn) {
    const int chunk = turn * TEAM + index % TEAM;
    if (index / TEAM < PIXELS && chunk < CHUNKS)
      finish(chunk_of(chunk), {image, y, x, chunk}, inputs, output);
  }
}
