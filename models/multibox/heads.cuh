// Reading one input's raw heads: scores become keys.
//
// SCORE is the type of the score head. Without EXTENDED, a row of the box head is four numbers in
// one of the first three codings, and the code for anything else is compiled out.

#include <cuda_fp16.h>

#include "boxes.cuh"
#include "keys.cuh"

typedef SCORE Score;

constexpr int LANE_COLUMNS = 3;  // a warp takes COCO's 81 or 91 columns in one go

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fc00000u); }
__device__ inline bool is_finite(float value) { return fabsf(value) < infinity(); }
__device__ inline float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

__device__ inline int anchor_of(const Head& head, Key key) {
  return index_of(key) >> head.column_bits;
}

__device__ inline int column_of(const Head& head, Key key) {
  return index_of(key) & ((1u << head.column_bits) - 1);
}

struct BoxRows {
  const void* values;
  long long offset, stride;
  bool is_half;

  __device__ float at(int anchor, int column) const {
    const long long index = offset + anchor * stride + column;
    return is_half ? widen(((const __half*)values)[index]) : ((const float*)values)[index];
  }
};

struct ScoreRows {
  const Score* values;
  long long stride;     // from one anchor to the next
  float2* normalisers;  // of softmax: each row's maximum, and its sum of exponentials
  BoxRows boxes;        // which hold the objectness

  __device__ const Score* row(int anchor) const { return values + anchor * stride; }
};

__device__ inline ScoreRows scores_of(const Head& head, const Run& run, long long input) {
  return {(const Score*)run.scores + input * run.score_strides[0], run.score_strides[1],
          (float2*)head.normalisers + input * head.anchor_count,
          {(const void*)run.boxes, input * run.box_strides[0], run.box_strides[1],
           run.box_bytes == sizeof(__half)}};
}

__device__ inline bool has_objectness(const Head& head) {
  return EXTENDED && head.objectness != OBJECTNESS_NONE;
}

// Neither factor of a product that is to score `threshold` can be under this.
__device__ inline float least_factor(const Head& head, float threshold) {
  if (!(threshold > 0)) return -infinity();
  return 0.9999f * threshold * (head.objectness == OBJECTNESS_GEOMETRIC_MEAN ? threshold : 1.0f);
}

// A raw value under every one that can score `threshold`. Most of a head is turned away by it,
// without being activated.
__device__ inline float raw_bound(const Head& head, float threshold) {
  if (head.activation == ACTIVATION_NONE) return threshold;
  const float share = fminf(threshold, 1.0f) * 0.9999f;
  if (head.activation == ACTIVATION_SOFTMAX || !(share > 1e-30f)) return -infinity();
  return __logf(__fdividef(share, 1.0f - share));
}

__device__ inline float activate(const Head& head, float raw, float2 normaliser) {
  if (head.activation == ACTIVATION_NONE) return raw;
  // One exp and one division serve both, since this is unrolled many times.
  const bool alone = head.activation == ACTIVATION_SIGMOID;
  const float power = expf(alone ? -raw : raw - normaliser.x);
  return (alone ? 1.0f : power) / (alone ? 1.0f + power : normaliser.y);
}

// A warp reads the rows of `anchors` (negative: no row), with all their loads in flight at once,
// and together calls `visit(i, keys)` with each lane's keys from row i; 0 where a score does not
// pass `threshold_of(column)`. Scores under `least` may be left out. Wide rows take several calls.
template <int ROWS, class ThresholdOf, class Visit>
__device__ void read_rows(const Head& head, const ScoreRows& scores,
                          const int (&anchors)[ROWS], float least, ThresholdOf threshold_of,
                          Visit visit) {
  const int lane = threadIdx.x % WARP;
  const bool joined = has_objectness(head);
  float own_objectness = 0.0f;  // lane i has that of row i
  if (joined) {
    int anchor = 0;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) anchor = lane == i ? max(anchors[i], 0) : anchor;
    own_objectness = sigmoid(scores.boxes.at(anchor, 4 * head.bins));
  }
  for (int first = 0; first < head.columns; first += WARP * LANE_COLUMNS) {
    Score raw[ROWS][LANE_COLUMNS];
    float thresholds[LANE_COLUMNS], bounds[LANE_COLUMNS];
    float least_objectness = infinity();
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      // Lanes past the end read the last column again, so that no load is behind a branch.
      const int column = min(first + c * WARP + lane, head.columns - 1);
      thresholds[c] = threshold_of(column);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) raw[i][c] = scores.row(max(anchors[i], 0))[column];
    }
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      const bool exists = first + c * WARP + lane < head.columns;
      float needed = fmaxf(thresholds[c], least);
      if (joined) needed = least_factor(head, needed);
      least_objectness = head.activation == ACTIVATION_NONE ? 0.0f : fminf(least_objectness, needed);
      bounds[c] = exists ? raw_bound(head, needed) : not_a_number();
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      bool promising = false;
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) promising |= widen(raw[i][c]) >= bounds[c];
      const float objectness = joined ? __shfl_sync(ALL_LANES, own_objectness, i) : 1.0f;
      if (joined) promising &= objectness >= least_objectness;
      if (!__any_sync(ALL_LANES, promising) || anchors[i] < 0) continue;

      const bool softmax = head.activation == ACTIVATION_SOFTMAX;
      const float2 normaliser = softmax ? scores.normalisers[anchors[i]] : make_float2(0, 1);
      Key keys[LANE_COLUMNS] = {};
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) {
        if (!(widen(raw[i][c]) >= bounds[c])) continue;
        float score = activate(head, widen(raw[i][c]), normaliser);
        if (joined) score *= objectness;
        if (joined && head.objectness == OBJECTNESS_GEOMETRIC_MEAN) score = sqrtf(score);
        const bool passes = head.keep_equal_score ? score >= thresholds[c] : score > thresholds[c];
        const unsigned index = unsigned(anchors[i]) << head.column_bits | (first + c * WARP + lane);
        if (passes && is_finite(score)) keys[c] = make_key(score, index);
      }
      visit(i, keys);
    }
  }
}

// Lane i gets the best key under `ceiling` of the row of anchors[i].
template <int ROWS, class ThresholdOf>
__device__ Key best_of_rows(const Head& head, const ScoreRows& scores,
                            const int (&anchors)[ROWS], Key ceiling, ThresholdOf threshold_of) {
  Key best = 0;
  read_rows(head, scores, anchors, -infinity(), threshold_of, [&](int i, const Key* keys) {
    Key own = 0;
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) own = larger(own, keys[c] < ceiling ? keys[c] : 0);
    own = warp_largest(own);
    if (threadIdx.x % WARP == i) best = larger(best, own);
  });
  return best;
}
