// The tensors that a convolution reads side by side, as if they were one.
#include "../kernel/formula.cuh"

constexpr int TAPS = KERNEL_HEIGHT * KERNEL_WIDTH;
constexpr int DEPTH = TAPS * IN_CHUNKS;

// Chunk `chunk` of pixel p is at base[p * pitch + chunk].
struct Source {
  const uint4* base;
  int pitch;
  unsigned zero;  // four bytes of padding, which in int8 are the zero point

  __device__ __forceinline__ Source(const Inputs& inputs, int chunk) {
    constexpr int chunks[] = {SOURCE_CHUNKS}, pitches[] = {SOURCE_PITCHES};
    constexpr unsigned zeros[] = {SOURCE_ZEROS};
    base = inputs.at[0], pitch = pitches[0], zero = zeros[0];
#pragma unroll
    for (int next = 1, first = chunks[0]; next < SOURCES; first += chunks[next++]) {
      if (chunk >= first) base = inputs.at[next] - first, pitch = pitches[next], zero = zeros[next];
    }
  }
};
