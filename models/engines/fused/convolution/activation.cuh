// The part of a convolution's formula that is done on its sums, before they are rounded.
#include "../kernel/formula.cuh"

__device__ __forceinline__ float activate(float own, int channel, const Inputs& inputs) {
#ifdef ACTIVATION
  return ACTIVATION;
#else
  if (LOW > -HALF_MAX) own = fmaxf(own, LOW);
  return HIGH < HALF_MAX ? fminf(own, HIGH) : own;
#endif
}

// A clamp is quicker on halves.
__device__ __forceinline__ __half2 activate_to_halves(float2 pair, int first,
                                                      const Inputs& inputs) {
#ifdef ACTIVATION
  return __floats2half2_rn(activate(pair.x, first, inputs), activate(pair.y, first + 1, inputs));
#else
  if (INT8 && LOW == 0 && HIGH == 1)  // the instruction that scales a sum does this too
    return __floats2half2_rn(__saturatef(pair.x), __saturatef(pair.y));
  return LOW == 0 ? clamp_pair(round_relu(pair.x, pair.y), -HALF_MAX, HIGH)
                  : clamp_pair(__floats2half2_rn(pair.x, pair.y), LOW, HIGH);
#endif
}
