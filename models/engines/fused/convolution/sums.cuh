// How a sum starts, and what it stands for when it ends.
#include "activation.cuh"

// A Scaling is for two channels: their biases or, in int8, the scale and the bias of each.
#if INT8
using Scaling = float4;

__device__ __forceinline__ void start_sums(int* pair, const Scaling&) {
  pair[0] = pair[1] = SUM_START;
}
__device__ __forceinline__ float2 scaled(const int* pair, const Scaling& by) {
  const auto to_float = [](int sum) { return SUM_START ? __int_as_float(sum) : float(sum); };
  return make_float2(fmaf(to_float(pair[0]), by.x, by.y), fmaf(to_float(pair[1]), by.z, by.w));
}
#else
using Scaling = float2;

__device__ __forceinline__ void start_sums(float* pair, const Scaling& biases) {
  pair[0] = biases.x, pair[1] = biases.y;
}
__device__ __forceinline__ float2 scaled(const float* pair, const Scaling&) {
  return make_float2(pair[0], pair[1]);
}
#endif
