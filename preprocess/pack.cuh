// Four levels, each clamped to a byte.
__device__ __forceinline__ unsigned pack_bytes(const int* levels) {
  unsigned word = 0;
#ifdef __CUDA_ARCH__
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(levels[3]), "r"(levels[2]));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(levels[1]), "r"(levels[0]));
#else
  for (int i = 0; i < 4; ++i) word |= (unsigned)min(max(levels[i], 0), 255) << 8 * i;
#endif
  return word;
}
