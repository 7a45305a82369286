// Activations are channels-last halves. A chunk is 8 channels of one pixel: 16 bytes, the unit of
// every load, store and offset in these kernels.
#include <cuda_fp16.h>

union Chunk {
  uint4 bits;
  __half2 pairs[4];
  __device__ Chunk() {}
  __device__ Chunk(uint4 value) : bits(value) {}
  __device__ Chunk(const Chunk& other) : bits(other.bits) {}
  __device__ void operator=(const Chunk& other) { bits = other.bits; }
};

constexpr float HALF_MAX = 65504.0f;

// sm_75 has no minimum or maximum of halves, and CUDA's stand-ins for them are four times as long.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
__device__ __forceinline__ __half2 pick(unsigned mask, __half2 a, __half2 b) {
  const unsigned bits =
      reinterpret_cast<unsigned&>(a) & mask | reinterpret_cast<unsigned&>(b) & ~mask;
  return reinterpret_cast<const __half2&>(bits);
}
__device__ __forceinline__ __half2 larger(__half2 a, __half2 b) {
  return pick(__hgt2_mask(a, b), a, b);
}
__device__ __forceinline__ __half2 smaller(__half2 a, __half2 b) {
  return pick(__hlt2_mask(a, b), a, b);
}
__device__ __forceinline__ __half2 fma_relu(__half2 a, __half2 b, __half2 c) {
  const __half2 sum = __hfma2(a, b, c), zero = __float2half2_rn(0);
  return pick(__hle2_mask(sum, zero), zero, sum);
}
#else
__device__ __forceinline__ __half2 larger(__half2 a, __half2 b) { return __hmax2(a, b); }
__device__ __forceinline__ __half2 smaller(__half2 a, __half2 b) { return __hmin2(a, b); }
__device__ __forceinline__ __half2 fma_relu(__half2 a, __half2 b, __half2 c) {
  return __hfma2_relu(a, b, c);
}
#endif

// The bounds are constants. One at the end of the range is no bound: it costs nothing, and lets an
// overflow show.
__device__ __forceinline__ __half2 clamp_pair(__half2 pair, float low, float high) {
  if (low > -HALF_MAX) pair = larger(pair, __float2half2_rn(low));
  if (high < HALF_MAX) pair = smaller(pair, __float2half2_rn(high));
  return pair;
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
