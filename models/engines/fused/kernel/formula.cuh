// What a layer's formula can call and read. formula_code.py writes FORMULA, the TERMS that it
// reads, and the TABLES of their rows, columns and channels.
#include "bytes.cuh"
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

// x·Φ(x). The polynomial is a fit of atanh(erf(x / √2)), which is right to 3e-5.
__device__ __forceinline__ float gelu(float x) {
  const float square = fminf(x * x, 50.0f);
  const float slope = fmaf(fmaf(-3.51517e-4f, square, 3.70056e-2f), square, 7.97508e-1f);
  return fmaf(x / 2, quick_tanh(x * slope), x / 2);
}

__device__ __forceinline__ const float* floats(const uint4* address) {
  return reinterpret_cast<const float*>(address);
}

__device__ __forceinline__ const int* integers(const uint4* address) {
  return reinterpret_cast<const int*>(address);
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

template <class Type>
__device__ __forceinline__ Lanes load_chunk(const Type* tensor, int chunk, bool exists) {
  Chunk value(make_uint4(0, 0, 0, 0));
  if (exists) value.bits = load_halves(tensor, chunk).bits;
  return widen(value);
}

__device__ __forceinline__ Lanes load_chunk(const float* tensor, int chunk, bool exists) {
  if (!exists) return {};
  const float4* both = reinterpret_cast<const float4*>(tensor + 8ll * chunk);
  const float4 a = both[0], b = both[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <class Type>
__device__ __forceinline__ void store_chunk(Type* tensor, int chunk, const Lanes& wide) {
  store_halves(tensor, chunk, narrow(wide));
}

__device__ __forceinline__ void store_chunk(float* tensor, int chunk, const Lanes& wide) {
  float4* both = reinterpret_cast<float4*>(tensor + 8ll * chunk);
  const float* v = wide.lanes;
  both[0] = make_float4(v[0], v[1], v[2], v[3]);
  both[1] = make_float4(v[4], v[5], v[6], v[7]);
}

__device__ __forceinline__ void store_halves(float* tensor, int chunk, Chunk value) {
  store_chunk(tensor, chunk, widen(value));
}

// In these three, a negative argument stands for zeros.
__device__ __forceinline__ int offset_of(int row, int column, int channel) {
  return (row | column | channel) >= 0 ? row + column + channel : -1;
}

template <class Type, int H, int W, int C>
__device__ __forceinline__ Lanes read_chunk(const uint4* tensor, int image, int y, int x,
                                            int chunk) {
  return load_chunk(reinterpret_cast<const Type*>(tensor), ((image * H + y) * W + x) * C + chunk,
                    (y | x | chunk) >= 0);
}

template <class Type, int H, int W, int C, class ChannelOf>
__device__ __forceinline__ Lanes read_lanes(const uint4* tensor, int image, int y, int x, int chunk,
                                            ChannelOf channel_of) {
  const Type* pixel = reinterpret_cast<const Type*>(tensor) + 8ll * (((image * H + y) * W + x) * C);
  Lanes wide;
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    const int channel = channel_of(8 * chunk + lane);
    wide.lanes[lane] = (y | x | channel) >= 0 ? float(pixel[channel]) : 0.0f;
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

// A chunk of a formula that is COUNT channels wide, with zeros in the spare lanes.
template <int COUNT, class LaneOf>
__device__ __forceinline__ Lanes each_lane(int chunk, LaneOf lane_of) {
  Lanes wide;
#pragma unroll
  for (int lane = 0; lane < 8; ++lane)
    wide.lanes[lane] = COUNT % 8 == 0 || 8 * chunk + lane < COUNT ? lane_of(lane) : 0.0f;
  return wide;
}

// The sum or the maximum of a pixel's COUNT channels. THREADS_A_PIXEL neighbouring threads take
// turns over its chunks, and all get the result. Whole warps must call it.
template <bool LARGEST, int COUNT, int THREADS_A_PIXEL, class ChunkOf>
__device__ __forceinline__ float reduce_channels(ChunkOf chunk_of) {
  constexpr int ALL = ceil_div(COUNT, 8), TURNS = ceil_div(ALL, THREADS_A_PIXEL);
  const auto combine = [](float a, float b) { return LARGEST ? fmaxf(a, b) : a + b; };
  float result = LARGEST ? -3.4e38f : 0.0f;
#pragma unroll 8
  for (int turn = 0; turn < TURNS; ++turn) {
    const int chunk = turn * THREADS_A_PIXEL + threadIdx.x % THREADS_A_PIXEL;
    const Lanes some = chunk_of(ALL % THREADS_A_PIXEL ? min(chunk, ALL - 1) : chunk);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      if (8 * chunk + lane < COUNT) result = combine(result, some.lanes[lane]);
  }
#pragma unroll
  for (int apart = 1; apart < THREADS_A_PIXEL; apart *= 2)
    result = combine(result, __shfl_xor_sync(~0u, result, apart));
  return result;
}
