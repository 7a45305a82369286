// Score calibration, around NMS on the raw scores. calibration.py and cpu.py are its reference.

#include "boxes.cuh"

constexpr float LARGEST = 3.4028234e38f;

// A block owns one input. Every column that is not barred competes, for at least RAW_BOXES places.
extern "C" __global__ void __launch_bounds__(128)
    widen_rules(Curves curves, const Rule* rules, const float* thresholds, Rule* raw_rules, float* raw_thresholds) {
  if (threadIdx.x == 0) {
    Rule rule = rules[blockIdx.x];
    rule.max_detections = max(rule.max_detections, RAW_BOXES);
    raw_rules[blockIdx.x] = rule;
  }
  for (int column = threadIdx.x; column < curves.columns; column += blockDim.x) {
    const long long at = (long long)blockIdx.x * curves.columns + column;
    raw_thresholds[at] = thresholds[at] > LARGEST ? thresholds[at] : -LARGEST;
  }
}

__device__ inline float calibrated(const Curves& curves, float score, int column) {
  const float4 curve = ((const float4*)curves.table)[column];  // scale, slope, offset, least score
  if (!(score > curve.w)) return curves.default_score;
  float x = curves.transform == TRANSFORM_IDENTITY ? score : logf(fmaxf(score, LEAST_SHARE));
  if (curves.transform == TRANSFORM_LOGIT) x -= logf(fmaxf(1.0f - score, LEAST_SHARE));
  return curve.x * (1.0f / (1.0f + expf(-(__fmul_rn(curve.y, x) + curve.z))));
}

// A block owns one input, and a thread one of the boxes that NMS kept.
extern "C" __global__ void __launch_bounds__(MAX_KEPT)
    calibrate(Curves curves, const Rule* rules, const float* thresholds, const Detection* raw_rows,
              const int* raw_counts, long long raw_stride, Detection* rows, int* counts, long long stride) {
  __shared__ float scores[MAX_KEPT];  // -LARGEST where a box does not pass
  const long long input = blockIdx.x;
  const int own = threadIdx.x, count = raw_counts[input], limit = rules[input].max_detections;
  const Detection* source = row_at(raw_rows, input * raw_stride + min(own, count), curves.coordinates);
  Detection found{};
  bool passes = false;
  if (own < count) {
    found = *source;
    found.score = calibrated(curves, found.score, found.column);
    const float threshold = thresholds[input * curves.columns + found.column];
    passes = curves.keep_equal_score ? found.score >= threshold : found.score > threshold;
    scores[own] = passes ? found.score : -LARGEST;
  }
  __syncthreads();
  int rank = 0, total = 0;
  for (int other = 0; other < count && (passes || own == 0); ++other) {
    rank += scores[other] > found.score || (scores[other] == found.score && other < own);
    total += scores[other] > -LARGEST;
  }
  if (passes && rank < limit) {
    write_row(row_at(rows, input * stride + rank, curves.coordinates), found, source, curves.coordinates);
  }
  if (own == 0) counts[input] = min(total, limit);
}
