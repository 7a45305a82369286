#include "../kernel/output.cuh"

// The L2 norm of each pixel's channels. Eight threads own a pixel; a row of blocks, an image.
extern "C" __global__ void __launch_bounds__(THREADS)
    l2_norm(const Inputs inputs, uint4* __restrict__ output, int images) {
  constexpr int IN_CHUNKS = ceil_div(IN_CHANNELS, 8);
  const int pixel = (blockIdx.x * THREADS + threadIdx.x) / 8;
  const uint4* chunks = inputs.at[0] + (blockIdx.y * PIXELS + min(pixel, PIXELS - 1)) * IN_CHUNKS;
  admit_next_kernel();
  await_earlier_kernels();

  float sum = 0;
#pragma unroll 4
  for (int chunk = threadIdx.x % 8; chunk < IN_CHUNKS; chunk += 8) {
    const Lanes one = widen(chunks[chunk]);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      if (8 * chunk + lane < IN_CHANNELS) sum = fmaf(one.lanes[lane], one.lanes[lane], sum);
  }
  for (int apart = 1; apart < 8; apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
  if (threadIdx.x % 8 != 0 || pixel >= PIXELS) return;
  const Position at{int(blockIdx.y), pixel / OUT_WIDTH, pixel % OUT_WIDTH, 0};
  finish(narrow({{sqrtf(sum)}}), at, inputs, output);
}
