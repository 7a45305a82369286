// Rows of the box head become corners and keypoints in the network's frame. boxes.py is the
// reference, and rounds in the same places.

#include "heads.cuh"

// One of a box's four numbers. With several bins, it is the mean index under their softmax.
__device__ inline float box_number(const Head& head, const BoxRows& boxes, int anchor, int which) {
  if (!EXTENDED || head.bins == 1) return boxes.at(anchor, which);
  float most = -infinity(), sum = 0.0f, moment = 0.0f;
#pragma unroll 8
  for (int bin = 0; bin < head.bins; ++bin) most = fmaxf(most, boxes.at(anchor, which * head.bins + bin));
#pragma unroll 1
  for (int bin = 0; bin < head.bins; ++bin) {
    const float power = expf(boxes.at(anchor, which * head.bins + bin) - most);
    sum += power;
    moment += __fmul_rn(power, bin);
  }
  return moment / sum;
}

__device__ inline float4 load_encoding(const Head& head, const BoxRows& boxes, int anchor) {
  float t[4];
#pragma unroll
  for (int which = 0; which < 4; ++which) t[which] = box_number(head, boxes, anchor, which);
  return head.y_first ? make_float4(t[1], t[0], t[3], t[2]) : make_float4(t[0], t[1], t[2], t[3]);
}

// The two ends of a box on one axis, from its two numbers for that axis.
__device__ inline float2 decode_axis(const Head& head, int index, int axis, float first, float second,
                                     float anchor_centre, float anchor_size) {
  first = __fmul_rn(first, head.variances[axis]);
  second = __fmul_rn(second, head.variances[2 + axis]);
  float unit = anchor_size;  // of `first`
  if (EXTENDED && head.coding == CODING_BOUNDED) {
    unit = ((const float*)head.cells)[2 * index + axis];
    first = 2.0f * sigmoid(first) - 1.0f;
    second = 2.0f * sigmoid(second);
    second = __fmul_rn(second, second);
  } else if (EXTENDED && head.coding == CODING_DISTANCES) {
    return make_float2(anchor_centre - __fmul_rn(first, unit), anchor_centre + __fmul_rn(second, unit));
  } else if (EXTENDED && head.coding > CODING_CORNERS) {
    const float half = __fmul_rn(anchor_size, 0.5f);
    if (head.coding == CODING_CORNER_OFFSETS) unit = 1.0f;
    return make_float2(anchor_centre - half + __fmul_rn(first, unit), anchor_centre + half + __fmul_rn(second, unit));
  }
  const float centre = __fmul_rn(first, unit) + anchor_centre;
  if (head.coding == CODING_CENTRE_SIZE) second = expf(second > head.max_log_size ? head.max_log_size : second);
  const float half = __fmul_rn(__fmul_rn(second, anchor_size), 0.5f);
  return make_float2(centre - half, centre + half);
}

// An empty box if the corners are not finite or do not show in the window.
__device__ inline float4 decode_box(const Head& head, const Rule& rule, float4 encoding, int index, float4 anchor) {
  float4 box = encoding;
  if (head.coding != CODING_CORNERS) {
    const float2 x = decode_axis(head, index, 0, encoding.x, encoding.z, anchor.x, anchor.z);
    const float2 y = decode_axis(head, index, 1, encoding.y, encoding.w, anchor.y, anchor.w);
    box = make_float4(x.x, y.x, x.y, y.y);
  }
  const bool finite = is_finite(box.x) && is_finite(box.y) && is_finite(box.z) && is_finite(box.w);
  if (head.clip_before_nms) box = clipped(box, make_float4(0, 0, 1, 1));
  return finite && !is_empty(to_pixels(box, rule)) ? box : make_float4(0, 0, 0, 0);
}

// Coordinate `which` of an anchor's keypoints, which run x, y, x, y.
__device__ inline float keypoint_coordinate(const Head& head, const BoxRows& boxes, int anchor, int which) {
  const int axis = which % 2, first = 4 * head.bins + has_objectness(head);
  const float number = boxes.at(anchor, first + (which ^ head.y_first));
  const float* own = (const float*)head.anchors + 4 * anchor;
  const float variance = axis ? head.variances[1] : head.variances[0];
  return __fmul_rn(__fmul_rn(is_finite(number) ? number : 0.0f, variance), own[2 + axis]) + own[axis];
}
