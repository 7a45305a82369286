// Activations are channels-last halves. A chunk is 8 channels of one pixel: 16 bytes, the unit of
// every load, store and offset in these kernels.
#include <cuda_fp16.h>

union Chunk {
  uint4 bits;
  __half2 pairs[4];
  __device__ Chunk() {}
  __device__ Chunk(uint4 value) : bits(value) {}
  __device__ Chunk(const Chunk& other) : bits(other.bits) {}
};

constexpr float HALF_MAX = 65504.0f;

// The bounds are constants. One at the end of the range is no bound: it costs nothing, and lets an
// overflow show.
__device__ __forceinline__ __half2 clamp_pair(__half2 pair, float low, float high) {
  if (low > -HALF_MAX) pair = __hmax2(pair, __float2half2_rn(low));
  if (high < HALF_MAX) pair = __hmin2(pair, __float2half2_rn(high));
  return pair;
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
