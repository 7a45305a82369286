// The inverse DCT of one 8×8 block, in one thread.
#include "../pack.cuh"

// libjpeg-turbo's SIMD code adds pairs of dequantised and of half-transformed values in 16 bits.
// Within this bound that loses nothing. Of 8-bit samples, even the sum of a block's magnitudes is
// under half of it before quantising, which cannot double one.
constexpr int BOUND = 1 << 14;

// The first pass multiplies the sum of its inputs' magnitudes by less than 6.
constexpr int SURELY_IN_BOUND = BOUND / 6;

// The row × 8 + column of each coefficient, in the order of the stream.
__device__ constexpr unsigned char ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// Of the table that starts with the byte that names it, by zig-zag index.
__device__ __forceinline__ int quantiser_step(const unsigned char* table, int k) {
  return table[0] >> 4 ? table[1 + 2 * k] << 8 | table[2 + 2 * k] : table[1 + k];
}

// libjpeg's accurate integer transform of x[0], x[STRIDE], ... in place, shifted after adding
// `bias`. Unsigned, because a block that is being flagged may overflow.
template <int STRIDE, int SHIFT>
__device__ __forceinline__ void transform(int* values, unsigned bias) {
  unsigned x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = values[i * STRIDE];
  const unsigned rotated = 4433 * (x[2] + x[6]);
  const unsigned outer = rotated + 6270 * x[2], inner = rotated - 15137 * x[6];
  const unsigned sum = 8192 * (x[0] + x[4]) + bias, difference = 8192 * (x[0] - x[4]) + bias;
  const unsigned even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
  const unsigned all = 9633 * (x[1] + x[3] + x[5] + x[7]);
  const unsigned a = -7373u * (x[1] + x[7]), b = -20995u * (x[3] + x[5]);
  const unsigned c = all - 16069 * (x[3] + x[7]), d = all - 3196 * (x[1] + x[5]);
  const unsigned odd[4] = {12299 * x[1] + a + d, 25172 * x[3] + b + c, 16819 * x[5] + b + d,
                           2446 * x[7] + a + c};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i * STRIDE] = (int)(even[i] + odd[i]) >> SHIFT;
    values[(7 - i) * STRIDE] = (int)(even[i] - odd[i]) >> SHIFT;
  }
}

// Writes the samples of a block whose dequantised coefficients lie in its first SIDE rows and
// columns. False if `check` finds it out of bounds.
template <int SIDE>
__device__ __forceinline__ bool write_samples(int (&values)[64], bool check, unsigned char* target,
                                              unsigned pitch) {
#pragma unroll
  for (int x = 0; x < SIDE; ++x) transform<8, 11>(values + x, 1 << 10);
  unsigned magnitudes = 0;
  if (check) {
#pragma unroll
    for (int i = 0; i < 64; ++i) magnitudes |= values[i] + BOUND;
  }
#pragma unroll
  for (int y = 0; y < 8; ++y, target += pitch) {
    transform<1, 18>(values + 8 * y, (1 << 17) + (128 << 18));
    *(uint2*)target = make_uint2(pack_bytes(values + 8 * y), pack_bytes(values + 8 * y + 4));
  }
  return magnitudes < 2 * BOUND;
}
