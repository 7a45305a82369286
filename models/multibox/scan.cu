// First stage of multibox detection: the only pass over the whole score head. It leaves one key an
// anchor, that of its best passing score, so scratch memory does not depend on how many pass.

#include "heads.cuh"

// Run by a warp. A NaN or +inf in the row makes the sum NaN, and then none of its scores passes.
__device__ inline float2 softmax_normaliser(const Score* row, int columns) {
  const int lane = threadIdx.x % WARP;
  float most = -infinity(), sum = 0.0f;
  for (int c = lane; c < columns; c += WARP) most = fmaxf(most, widen(row[c]));
  for (int step = WARP / 2; step; step /= 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, step));
  for (int c = lane; c < columns; c += WARP) sum += expf(widen(row[c]) - most);
  for (int step = WARP / 2; step; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  return make_float2(most, sum);
}

// A warp owns SCAN_ROWS consecutive anchors of input blockIdx.y; a lane, every 32nd column of them.
// Four blocks a multiprocessor keep enough loads in flight.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 4) scan(Head head, Run run) {
  const long long input = blockIdx.y;
  const int lane = threadIdx.x % WARP;
  const int first = (blockIdx.x * SCAN_THREADS + threadIdx.x) / WARP * SCAN_ROWS;
  if (first >= head.anchor_count) return;
  const ScoreRows scores = scores_of(head, run, input);
  const float* thresholds = (const float*)run.thresholds + input * head.columns;

  if (head.activation == ACTIVATION_SOFTMAX) {
    for (int anchor = first; anchor < min(first + SCAN_ROWS, head.anchor_count); ++anchor) {
      const float2 normaliser = softmax_normaliser(scores.row(anchor), head.columns);
      if (lane == 0) scores.normalisers[anchor] = normaliser;
    }
    __syncwarp();
  }
  int anchors[SCAN_ROWS];
#pragma unroll
  for (int i = 0; i < SCAN_ROWS; ++i) anchors[i] = first + i < head.anchor_count ? first + i : -1;
  const Key best = best_of_rows(head, scores, anchors, ~Key(0), [&](int c) { return thresholds[c]; });
  if (lane < SCAN_ROWS && first + lane < head.anchor_count) {
    ((Key*)head.best_keys)[input * head.anchor_count + first + lane] = best;
  }
}
