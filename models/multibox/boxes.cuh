// A box is a float4 of x1, y1, x2, y2. Products are rounded on their own, never fused with a sum,
// so that an overlap at a threshold falls on the same side of it as in boxes.py.

__device__ inline float area_of(float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); }

__device__ inline bool is_empty(float4 box) { return !(box.z > box.x && box.w > box.y); }

__device__ inline float4 intersection(float4 a, float4 b) {
  return make_float4(fmaxf(a.x, b.x), fmaxf(a.y, b.y), fminf(a.z, b.z), fminf(a.w, b.w));
}

__device__ inline float iou(float4 a, float4 b) {
  const float4 both = intersection(a, b);
  if (is_empty(both)) return 0.0f;
  const float common = area_of(both);
  return common / (area_of(a) + area_of(b) - common);
}

__device__ inline float4 clipped(float4 box, float4 to) {
  return make_float4(fminf(fmaxf(box.x, to.x), to.z), fminf(fmaxf(box.y, to.y), to.w),
                     fminf(fmaxf(box.z, to.x), to.z), fminf(fmaxf(box.w, to.y), to.w));
}

__device__ inline float4 box_from(const float (&corners)[4]) {
  return make_float4(corners[0], corners[1], corners[2], corners[3]);
}

// From the network's frame to the image that was sent, clipped to the rule's window.
__device__ inline float4 to_pixels(float4 box, const Rule& rule) {
  const bool flip_x = rule.scale[0] < 0, flip_y = rule.scale[1] < 0;
  const float4 pixels = make_float4(__fmul_rn(flip_x ? box.z : box.x, rule.scale[0]) + rule.origin[0],
                                    __fmul_rn(flip_y ? box.w : box.y, rule.scale[1]) + rule.origin[1],
                                    __fmul_rn(flip_x ? box.x : box.z, rule.scale[0]) + rule.origin[0],
                                    __fmul_rn(flip_y ? box.y : box.w, rule.scale[1]) + rule.origin[1]);
  return clipped(pixels, box_from(rule.window));
}

// A row of an answer is a Detection, and then the coordinates of its keypoints.
__device__ inline Detection* row_at(const void* rows, long long index, int coordinates) {
  return (Detection*)((char*)rows + index * (sizeof(Detection) + coordinates * sizeof(float)));
}

__device__ inline void write_row(Detection* row, const Detection& found, const Detection* source, int coordinates) {
  *row = found;
  for (int c = 0; c < coordinates; ++c) ((float*)(row + 1))[c] = ((const float*)(source + 1))[c];
}

__device__ inline bool within_class(const Rule& rule) {
  return rule.nms == NMS_PER_CLASS || rule.nms == NMS_BEST_CLASS;
}
