// What a layer's formula can call and read. formula_code.py writes FORMULA, the TERMS that it
// reads, and the TABLES of their rows, columns and channels.
#include "chunk.cuh"
#include "ptx.cuh"

// None is __restrict__: the compiler may move such loads ahead of await_earlier_kernels().
struct Inputs {
  const uint4* at[INPUTS];
};
struct Position {
  int image, y, x, chunk;
};
struct Lanes {
  float lanes[8];
};
TABLES

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
__device__ __forceinline__ float silu(float x) { return fmaf(x / 2, quick_tanh(x / 2), x / 2); }
__device__ __forceinline__ float hard_swish(float x) { return x * __saturatef(x * (1.0f / 6) + 0.5f); }
__device__ __forceinline__ float leaky(float x, float slope) { return x < 0 ? x * slope : x; }
__device__ __forceinline__ float elu(float x, float a) { return x < 0 ? a * (__expf(x) - 1) : x; }
__device__ __forceinline__ float softplus(float x) { return x > 15 ? x : __logf(1 + __expf(x)); }
__device__ __forceinline__ float mix(float a, float b, float share) { return fmaf(b - a, share, a); }

__device__ __forceinline__ const float* floats(const uint4* address) {
  return reinterpret_cast<const float*>(address);
}

__device__ __forceinline__ Lanes widen(const Chunk& chunk) {
  Lanes wide;
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    wide.lanes[2 * p] = __low2float(chunk.pairs[p]);
    wide.lanes[2 * p + 1] = __high2float(chunk.pairs[p]);
  }
  return wide;
}

__device__ __forceinline__ Chunk narrow(const Lanes& wide) {
  Chunk chunk;
#pragma unroll
  for (int p = 0; p < 4; ++p)
    chunk.pairs[p] = __floats2half2_rn(wide.lanes[2 * p], wide.lanes[2 * p + 1]);
  return chunk;
}

// In these two, a negative row, column, chunk or channel gives zeros.
template <int H, int W, int C>
__device__ __forceinline__ Lanes read_chunk(const uint4* tensor, int image, int y, int x,
                                            int chunk) {
  Chunk value(make_uint4(0, 0, 0, 0));
  if ((y | x | chunk) >= 0) value.bits = tensor[((image * H + y) * W + x) * C + chunk];
  return widen(value);
}

template <int H, int W, int C, class ChannelOf>
__device__ __forceinline__ Lanes read_lanes(const uint4* tensor, int image, int y, int x, int chunk,
                                            ChannelOf channel_of) {
  const __half* pixel = reinterpret_cast<const __half*>(tensor + ((image * H + y) * W + x) * C);
  Lanes wide;
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    const int channel = channel_of(8 * chunk + lane);
    wide.lanes[lane] = (y | x | channel) >= 0 ? __half2float(pixel[channel]) : 0.0f;
  }
  return wide;
}

// An axis of 1 is broadcast.
template <int H, int W, int C>
__device__ __forceinline__ Lanes read_constant(const uint4* values, const Position& at) {
  const int index = ((H > 1 ? at.y : 0) * W + (W > 1 ? at.x : 0)) * C + (C > 1 ? at.chunk : 0);
  const float4* both = reinterpret_cast<const float4*>(values) + 2 * index;
  const float4 a = __ldg(both), b = __ldg(both + 1);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}
