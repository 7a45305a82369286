// Reading one input's raw heads: scores become keys, and box encodings become corners.

#include <cuda_fp16.h>

#include "boxes.cuh"
#include "keys.cuh"

constexpr int LANE_COLUMNS = 3;  // a warp takes COCO's 81 or 91 columns in one go

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fc00000u); }
__device__ inline bool is_finite(float value) { return fabsf(value) < infinity(); }

__device__ inline int anchor_of(const Head& head, Key key) {
  return index_of(key) >> head.column_bits;
}

__device__ inline int column_of(const Head& head, Key key) {
  return index_of(key) & ((1u << head.column_bits) - 1);
}

template <class Score>
struct ScoreRows {
  const Score* values;
  long long stride;     // from one anchor to the next
  float2* normalisers;  // of softmax: each row's maximum, and its sum of exponentials

  __device__ const Score* row(int anchor) const { return values + anchor * stride; }
};

template <class Score>
__device__ ScoreRows<Score> scores_of(const Head& head, const Run& run, long long input) {
  return {(const Score*)run.scores + input * run.score_strides[0], run.score_strides[1],
          (float2*)head.normalisers + input * head.anchor_count};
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
  const bool sigmoid = head.activation == ACTIVATION_SIGMOID;
  const float power = expf(sigmoid ? -raw : raw - normaliser.x);
  return (sigmoid ? 1.0f : power) / (sigmoid ? 1.0f + power : normaliser.y);
}

// A warp reads the rows of `anchors` (negative: no row), with all their loads in flight at once,
// and together calls `visit(i, keys)` with each lane's keys from row i; 0 where a score does not
// pass `threshold_of(column)`. Scores under `least` may be left out. Wide rows take several calls.
template <int ROWS, class Score, class ThresholdOf, class Visit>
__device__ void read_rows(const Head& head, const ScoreRows<Score>& scores,
                          const int (&anchors)[ROWS], float least, ThresholdOf threshold_of,
                          Visit visit) {
  const int lane = threadIdx.x % WARP;
  for (int first = 0; first < head.columns; first += WARP * LANE_COLUMNS) {
    Score raw[ROWS][LANE_COLUMNS];
    float thresholds[LANE_COLUMNS], bounds[LANE_COLUMNS];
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
      bounds[c] = exists ? raw_bound(head, fmaxf(thresholds[c], least)) : not_a_number();
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      bool promising = false;
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) promising |= widen(raw[i][c]) >= bounds[c];
      if (!__any_sync(ALL_LANES, promising) || anchors[i] < 0) continue;

      const bool softmax = head.activation == ACTIVATION_SOFTMAX;
      const float2 normaliser = softmax ? scores.normalisers[anchors[i]] : make_float2(0, 1);
      Key keys[LANE_COLUMNS] = {};
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) {
        if (!(widen(raw[i][c]) >= bounds[c])) continue;
        const float score = activate(head, widen(raw[i][c]), normaliser);
        const bool passes = head.keep_equal_score ? score >= thresholds[c] : score > thresholds[c];
        const unsigned index = unsigned(anchors[i]) << head.column_bits | (first + c * WARP + lane);
        if (passes && is_finite(score)) keys[c] = make_key(score, index);
      }
      visit(i, keys);
    }
  }
}

// Lane i gets the best key under `ceiling` of the row of anchors[i].
template <int ROWS, class Score, class ThresholdOf>
__device__ Key best_of_rows(const Head& head, const ScoreRows<Score>& scores,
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

template <class Number>
__device__ float4 load_encoding(const Head& head, const Number* t) {
  const float4 read = make_float4(widen(t[0]), widen(t[1]), widen(t[2]), widen(t[3]));
  return head.y_first ? make_float4(read.y, read.x, read.w, read.z) : read;
}

// The two ends of a box on one axis.
__device__ inline float2 decode_axis(const Head& head, int axis, float shift, float growth,
                                     float anchor_centre, float anchor_size) {
  const float centre = __fmul_rn(__fmul_rn(shift, head.variances[axis]), anchor_size) + anchor_centre;
  float size = __fmul_rn(growth, head.variances[2 + axis]);
  if (head.coding == CODING_CENTRE_SIZE) size = expf(size > head.max_log_size ? head.max_log_size : size);
  const float half = __fmul_rn(__fmul_rn(size, anchor_size), 0.5f);
  return make_float2(centre - half, centre + half);
}

// Corners in the network's frame; an empty box if they are not finite or do not show in the window.
__device__ inline float4 decode_box(const Head& head, const Rule& rule, float4 encoding, float4 anchor) {
  float4 box = encoding;
  if (head.coding != CODING_CORNERS) {
    const float2 x = decode_axis(head, 0, encoding.x, encoding.z, anchor.x, anchor.z);
    const float2 y = decode_axis(head, 1, encoding.y, encoding.w, anchor.y, anchor.w);
    box = make_float4(x.x, y.x, x.y, y.y);
  }
  const bool finite = is_finite(box.x) && is_finite(box.y) && is_finite(box.z) && is_finite(box.w);
  if (head.clip_before_nms) box = clipped(box, make_float4(0, 0, 1, 1));
  return finite && !is_empty(to_pixels(box, rule)) ? box : make_float4(0, 0, 0, 0);
}
