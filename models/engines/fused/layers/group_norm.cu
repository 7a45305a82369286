#include "../kernel/output.cuh"

constexpr int PIXELS = OUT_HEIGHT * OUT_WIDTH, SPAN = THREADS / BLOCK_CHUNKS;

// For each of a thread's channels, the mean over its whole group, from every thread's sums.
__device__ __forceinline__ Lanes group_means(const Lanes& sums, Lanes* shared) {
  shared[threadIdx.x] = sums;
  __syncthreads();
  for (int left = SPAN; left > 1; left = ceil_div(left, 2)) {
    if (threadIdx.x < left / 2 * BLOCK_CHUNKS) {
      const Lanes& other = shared[threadIdx.x + ceil_div(left, 2) * BLOCK_CHUNKS];
      for (int lane = 0; lane < 8; ++lane) shared[threadIdx.x].lanes[lane] += other.lanes[lane];
    }
    __syncthreads();
  }
  Lanes means{};
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    const int first = (threadIdx.x % BLOCK_CHUNKS * 8 + lane) / GROUP * GROUP;
    for (int channel = first; channel < first + GROUP; ++channel)
      means.lanes[lane] += shared[channel / 8].lanes[channel % 8] * (1.0f / PIXELS / GROUP);
  }
  __syncthreads();
  return means;
}

// A block owns BLOCK_CHUNKS chunks of one image, and a thread one of those in every SPAN-th pixel.
// It goes through them three times: for the mean, for the variance, and to store the results.
extern "C" __global__ void __launch_bounds__(THREADS)
    group_norm(const Inputs inputs, uint4* __restrict__ output, int images) {
  __shared__ Lanes shared[THREADS];
  const int chunk = blockIdx.x * BLOCK_CHUNKS + threadIdx.x % BLOCK_CHUNKS;
  const auto each_value = [&](auto visit) {
    if (threadIdx.x >= SPAN * BLOCK_CHUNKS || chunk >= CHUNKS) return;
#pragma unroll 4
    for (int pixel = threadIdx.x / BLOCK_CHUNKS; pixel < PIXELS; pixel += SPAN)
      visit(pixel, widen(inputs.at[0][(blockIdx.y * PIXELS + pixel) * CHUNKS + chunk]));
  };
  admit_next_kernel();
  await_earlier_kernels();

  Lanes sums{}, squares{};
  each_value([&](int, const Lanes& value) {
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) sums.lanes[lane] += value.lanes[lane];
  });
  const Lanes means = group_means(sums, shared);
  each_value([&](int, const Lanes& value) {
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      const float apart = value.lanes[lane] - means.lanes[lane];
      squares.lanes[lane] = fmaf(apart, apart, squares.lanes[lane]);
    }
  });
  Lanes scales = group_means(squares, shared);
#pragma unroll
  for (float& scale : scales.lanes) scale = rsqrtf(scale + EPSILON);
  each_value([&](int pixel, Lanes value) {
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      value.lanes[lane] = (value.lanes[lane] - means.lanes[lane]) * scales.lanes[lane];
    finish(value, {int(blockIdx.y), pixel / OUT_WIDTH, pixel % OUT_WIDTH, chunk}, inputs, output);
  });
}
