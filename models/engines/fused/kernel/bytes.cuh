// An element of an int8 tensor, which stands for (value - ZERO) × a step. Its chunk is 8 bytes.
// The conversions work on pairs of halves, in which 1024 + n has the byte n as its lowest bits.
#include "chunk.cuh"

template <unsigned STEP_BITS, int ZERO>
struct Byte {
  unsigned char value;

  static __device__ float step() { return __uint_as_float(STEP_BITS); }
  __device__ explicit operator float() const { return (int(value) - ZERO) * step(); }
};

template <unsigned STEP_BITS, int ZERO>
__device__ __forceinline__ Chunk load_halves(const Byte<STEP_BITS, ZERO>* tensor, int chunk) {
  const uint2 bytes = reinterpret_cast<const uint2*>(tensor)[chunk];
  constexpr unsigned HIGH_BYTES = 0x64;
  Chunk value(make_uint4(__byte_perm(bytes.x, HIGH_BYTES, 0x4140),
                         __byte_perm(bytes.x, HIGH_BYTES, 0x4342),
                         __byte_perm(bytes.y, HIGH_BYTES, 0x4140),
                         __byte_perm(bytes.y, HIGH_BYTES, 0x4342)));
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    const __half2 steps = __hsub2(value.pairs[p], __float2half2_rn(1024 + ZERO));
    value.pairs[p] = __hmul2(steps, __float2half2_rn(tensor->step()));
  }
  return value;
}

// Stores values from 0 to 1 as the bytes from 0 to 255.
__device__ __forceinline__ void store_shares(void* tensor, int chunk, Chunk value) {
#pragma unroll
  for (int p = 0; p < 4; ++p)
    value.pairs[p] = __hfma2(value.pairs[p], __float2half2_rn(255), __float2half2_rn(1024));
  const uint4 bits = value.bits;
  static_cast<uint2*>(tensor)[chunk] =
      make_uint2(__byte_perm(bits.x, bits.y, 0x6420), __byte_perm(bits.z, bits.w, 0x6420));
}

template <unsigned STEP_BITS, int ZERO>
__device__ __forceinline__ void store_halves(Byte<STEP_BITS, ZERO>* tensor, int chunk,
                                             Chunk value) {
#pragma unroll
  for (int p = 0; p < 4; ++p)
    value.pairs[p] = __hfma2_sat(value.pairs[p], __float2half2_rn(1 / (255 * tensor->step())),
                                 __float2half2_rn(ZERO / 255.0f));
  store_shares(tensor, chunk, value);
}

__device__ __forceinline__ Chunk load_halves(const __half* tensor, int chunk) {
  return reinterpret_cast<const uint4*>(tensor)[chunk];
}

__device__ __forceinline__ void store_halves(__half* tensor, int chunk, Chunk value) {
  reinterpret_cast<uint4*>(tensor)[chunk] = value.bits;
}
