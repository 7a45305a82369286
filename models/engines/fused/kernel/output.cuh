// How every kernel ends: the layer's formula on one chunk, and the store.
#include "formula.cuh"

// A pixel's chunks go out in runs of RUN, RUN_PITCH apart: for a head, one run an anchor.
__device__ __forceinline__ void finish(Chunk value, const Position& at, const Inputs& inputs,
                                       uint4* output) {
#ifdef FORMULA
  const Lanes terms[] = {TERMS};
  Lanes wide = widen(value);
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    const float own = wide.lanes[lane];
    // A spare lane could come out as NaN, which even a weight of zero would pass on.
    const bool spare = CHANNELS % 8 != 0 && lane >= CHANNELS % 8 && at.chunk == CHUNKS - 1;
    wide.lanes[lane] = spare ? 0.0f : FORMULA;
  }
  value.bits = narrow(wide).bits;
#endif
  const int within_pixel =
      RUN == CHUNKS ? at.chunk : unsigned(at.chunk) / RUN * RUN_PITCH + unsigned(at.chunk) % RUN;
  const int pixel = at.y * OUT_WIDTH + at.x;
  output[at.image * IMAGE_PITCH + pixel * (CHUNKS / RUN * RUN_PITCH) + within_pixel] = value.bits;
}
