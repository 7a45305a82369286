#include "../kernel/output.cuh"

__device__ __forceinline__ float combine(float a, float b) { return MAXIMUM ? fmaxf(a, b) : a + b; }

// The mean or the maximum of each channel. A block owns BLOCK_CHUNKS chunks of one image, and a
// thread one of those in every SPAN-th pixel.
extern "C" __global__ void __launch_bounds__(THREADS)
    pool(const Inputs inputs, uint4* __restrict__ output, int images) {
  constexpr int SPAN = THREADS / BLOCK_CHUNKS;
  __shared__ Lanes by_warp[THREADS / 32][BLOCK_CHUNKS];
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = blockIdx.x * BLOCK_CHUNKS + own;
  const uint4* pixels = inputs.at[0] + (blockIdx.y * PIXELS * CHUNKS + min(chunk, CHUNKS - 1));
  admit_next_kernel();
  await_earlier_kernels();

  Lanes all;
  for (float& lane : all.lanes) lane = MAXIMUM ? -HALF_MAX : 0;
#pragma unroll 4
  for (int pixel = threadIdx.x / BLOCK_CHUNKS; pixel < PIXELS; pixel += SPAN) {
    const Lanes one = widen(pixels[pixel * CHUNKS]);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) all.lanes[lane] = combine(all.lanes[lane], one.lanes[lane]);
  }
#pragma unroll
  for (int apart = BLOCK_CHUNKS; apart < 32; apart *= 2)
    for (float& lane : all.lanes) lane = combine(lane, __shfl_xor_sync(~0u, lane, apart));
  if (threadIdx.x % 32 < BLOCK_CHUNKS) by_warp[threadIdx.x / 32][own] = all;
  __syncthreads();

  if (threadIdx.x >= BLOCK_CHUNKS || chunk >= CHUNKS) return;
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    for (int warp = 1; warp < THREADS / 32; ++warp)
      all.lanes[lane] = combine(all.lanes[lane], by_warp[warp][own].lanes[lane]);
    if (!MAXIMUM) all.lanes[lane] *= 1.0f / PIXELS;
  }
  finish(all, {int(blockIdx.y), 0, 0, chunk}, inputs, output);
}
