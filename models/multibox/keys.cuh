// Keys order candidates, and no two of an input are equal, so whatever order threads find them in,
// the result is the same. A larger key is better: higher score, then lower index. 0 is "none".

typedef unsigned long long Key;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline Key make_key(float score, unsigned index) {
  const unsigned bits = score == 0.0f ? 0u : __float_as_uint(score);  // -0 ties with +0
  const unsigned ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key(ordered) << 32 | ~index;
}

__device__ inline float score_of(Key key) {
  const unsigned ordered = key >> 32;
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

__device__ inline unsigned index_of(Key key) { return ~unsigned(key); }

__device__ inline Key larger(Key a, Key b) { return a > b ? a : b; }

__device__ inline Key warp_largest(Key key) {
  for (int step = WARP / 2; step; step /= 2) key = larger(key, __shfl_xor_sync(ALL_LANES, key, step));
  return key;
}
