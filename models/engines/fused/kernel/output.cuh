// How every kernel ends: the layer's formula on one chunk, and the store.
#include "formula.cuh"

// A pixel's chunks go out in runs of RUN, RUN_PITCH apart: for a head, one run an anchor.
__device__ __forceinline__ int output_slot(const Position& at) {
  const int within_pixel =
      RUN == CHUNKS ? at.chunk : unsigned(at.chunk) / RUN * RUN_PITCH + unsigned(at.chunk) % RUN;
  const int pixel = at.y * OUT_WIDTH + at.x;
  return at.image * IMAGE_PITCH + pixel * (CHUNKS / RUN * RUN_PITCH) + within_pixel;
}

__device__ __forceinline__ Lanes with_formula(Lanes wide, const Position& at,
                                              const Inputs& inputs) {
#ifdef FORMULA
  const Lanes terms[] = {TERMS};
#pragma unroll
  for (int lane = 0; lane < 8; ++lane) {
    const float own = wide.lanes[lane];
    // A spare lane could come out as NaN, which even a weight of zero would pass on.
    const bool spare = CHANNELS % 8 != 0 && lane >= CHANNELS % 8 && at.chunk == CHUNKS - 1;
    wide.lanes[lane] = spare ? 0.0f : FORMULA;
  }
#endif
  return wide;
}

__device__ __forceinline__ Chunk with_formula(const Chunk& value, const Position& at,
                                              const Inputs& inputs) {
#ifdef FORMULA
  return narrow(with_formula(widen(value), at, inputs));
#else
  return value;
#endif
}

// In bytes, a pixel may end in a spare chunk. Left unwritten, it would make L2 fetch its sector.
__device__ __forceinline__ void fill_spare_chunk(int slot, uint4* output) {
  if (sizeof(OUT_TYPE) == 1 && CHUNKS % 2 && unsigned(slot) % RUN_PITCH == CHUNKS - 1)
    reinterpret_cast<uint2*>(output)[slot + 1] = make_uint2(0, 0);
}

__device__ __forceinline__ void store(const Lanes& wide, int slot, uint4* output) {
  store_chunk(reinterpret_cast<OUT_TYPE*>(output), slot, wide);
  fill_spare_chunk(slot, output);
}

__device__ __forceinline__ void store(const Chunk& value, int slot, uint4* output) {
  store_halves(reinterpret_cast<OUT_TYPE*>(output), slot, value);
  fill_spare_chunk(slot, output);
}

__device__ __forceinline__ void finish(const Lanes& wide, const Position& at, const Inputs& inputs,
                                       uint4* output) {
  store(with_formula(wide, at, inputs), output_slot(at), output);
}

__device__ __forceinline__ void finish(Chunk value, const Position& at, const Inputs& inputs,
                                       uint4* output) {
#ifdef FORMULA
  finish(widen(value), at, inputs, output);
#else
  store(value, output_slot(at), output);
#endif
}
