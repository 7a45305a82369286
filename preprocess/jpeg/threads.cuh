// How the threads of a block work together.

constexpr unsigned ALL_LANES = 0xffffffffu;

struct Scanned {
  int before, total;
};

// Combines the values of the threads before this one, and of all. 0 must be the identity.
template <class Combine>
__device__ __forceinline__ Scanned scan_block(int value, Combine combine) {
  __shared__ int warp_totals[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto scan_warp = [&](int running) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, running, distance);
      if (lane >= distance) running = combine(earlier, running);
    }
    return running;
  };
  const int in_warp = scan_warp(value);
  __syncthreads();
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const int warps = scan_warp(lane < blockDim.x / 32 ? warp_totals[lane] : 0);
  const int earlier_lanes = __shfl_up_sync(ALL_LANES, in_warp, 1);
  const int earlier_warps = __shfl_sync(ALL_LANES, warps, max(warp - 1, 0));
  return {combine(warp ? earlier_warps : 0, lane ? earlier_lanes : 0),
          __shfl_sync(ALL_LANES, warps, 31)};
}

__device__ __forceinline__ Scanned sum_block(int value) {
  return scan_block(value, [](int a, int b) { return (int)((unsigned)a + b); });
}

// A pointer to shared memory that the compiler has to keep in a register. For sm_90 it otherwise
// derives it anew in every turn of a loop, from a slow special register. All lanes call it.
template <class T>
__device__ __forceinline__ T* in_register(T* pointer) {
#ifdef __CUDA_ARCH__
  const unsigned address = __cvta_generic_to_shared(pointer);
  return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, address, 0));
#else
  return pointer;
#endif
}
