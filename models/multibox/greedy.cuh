// Greedy NMS over sorted candidates, 32 at a step, by a block of 32 warps.

#include "heads.cuh"

constexpr int NOBODY = -1;

// What a warp finds out about its candidate. Masks have a bit for each better one of the step.
struct Rivals {
  int suppressor;     // the first kept box that suppresses it, or NOBODY
  int kept_of_class;  // valid if there is no suppressor
  unsigned clashing;  // those that suppress it if they are kept
  unsigned same_class;
};

struct Greedy {
  float4 boxes[MAX_KEPT];
  Key keys[MAX_KEPT];
  int count;
  Rivals rivals[WARP];
  int clusters[WARP];  // the kept box that each candidate of the step is, or is suppressed by
};

// Boxes with nothing in common never suppress each other, even at a threshold of 0.
__device__ inline bool overlap_enough(const Head& head, const Rule& rule, float4 a, float4 b) {
  const float overlap = iou(a, b);
  return overlap > rule.iou_threshold ||
         (head.suppress_equal_iou && overlap == rule.iou_threshold && overlap > 0);
}

// Run by the warp that owns candidate `own` of the step.
__device__ inline Rivals find_rivals(const Head& head, const Rule& rule, const Greedy& kept,
                                     int kept_count, const Key* keys, const float4* boxes, int own) {
  const int lane = threadIdx.x % WARP;
  const float4 box = boxes[own];
  const int column = column_of(head, keys[own]);
  const bool any_class = !within_class(rule);

  Rivals rivals{NOBODY, 0, 0, 0};
  const bool kin = lane < own && (any_class || column_of(head, keys[lane]) == column);
  rivals.same_class = __ballot_sync(ALL_LANES, kin);
  rivals.clashing = __ballot_sync(ALL_LANES, kin && overlap_enough(head, rule, boxes[lane], box));
  for (int first = 0; first < kept_count && rivals.suppressor == NOBODY; first += WARP) {
    const int k = first + lane;
    const bool competes = k < kept_count && (any_class || column_of(head, kept.keys[k]) == column);
    const unsigned hits =
        __ballot_sync(ALL_LANES, competes && overlap_enough(head, rule, kept.boxes[k], box));
    rivals.kept_of_class += __popc(__ballot_sync(ALL_LANES, competes));
    if (hits) rivals.suppressor = first + __ffs(hits) - 1;
  }
  return rivals;
}

// Run by one warp, a lane for each of the step's `count` candidates. `seen` counts each column's
// candidates so far where top-k is by class, and is otherwise null.
__device__ inline void settle(const Head& head, const Rule& rule, Greedy& kept, int kept_count,
                              const Key* keys, const float4* boxes, int count, int* seen) {
  const int lane = threadIdx.x;
  const bool present = lane < count;
  const Rivals rivals = present ? kept.rivals[lane] : Rivals{NOBODY, 0, 0, 0};
  bool eligible = present && rivals.suppressor == NOBODY && !is_empty(boxes[lane]);
  if (seen) {
    int* seen_of_class = present ? &seen[column_of(head, keys[lane])] : nullptr;
    if (present && *seen_of_class + __popc(rivals.same_class) >= rule.top_k) eligible = false;
    __syncwarp();
    if (present) atomicAdd(seen_of_class, 1);
  }

  // A lane's verdict depends only on lower lanes', so each pass fixes at least one more of them,
  // and the only fixed point is the sequential answer. Two or three passes usually reach it.
  const bool capped = rule.nms == NMS_PER_CLASS && head.max_per_class;
  const int class_room = capped ? head.max_per_class - rivals.kept_of_class : WARP;
  unsigned chosen = __ballot_sync(ALL_LANES, eligible), before;
  do {
    before = chosen;
    chosen = __ballot_sync(ALL_LANES, eligible && !(rivals.clashing & before) &&
                                          __popc(rivals.same_class & before) < class_room);
  } while (chosen != before);

  const auto place_of = [&](int other) { return kept_count + __popc(chosen & ((1u << other) - 1)); };
  int cluster = rivals.suppressor;
  if (chosen >> lane & 1) {
    cluster = place_of(lane);
    if (cluster < rule.max_detections) {
      kept.boxes[cluster] = boxes[lane];
      kept.keys[cluster] = keys[lane];
    }
  } else if (cluster == NOBODY && (rivals.clashing & chosen)) {
    cluster = place_of(__ffs(rivals.clashing & chosen) - 1);
  }
  kept.clusters[lane] = cluster;
  if (lane == 0) kept.count = min(kept_count + __popc(chosen), rule.max_detections);
}

// Takes up to 32 more candidates, and returns how many boxes are kept now.
__device__ inline int greedy_step(const Head& head, const Rule& rule, Greedy& kept, int kept_count,
                                  const Key* keys, const float4* boxes, int count, int* seen) {
  const int warp = threadIdx.x / WARP;
  if (warp < count) {
    const Rivals rivals = find_rivals(head, rule, kept, kept_count, keys, boxes, warp);
    if (threadIdx.x % WARP == 0) kept.rivals[warp] = rivals;
  }
  __syncthreads();
  if (warp == 0) settle(head, rule, kept, kept_count, keys, boxes, count, seen);
  __syncthreads();
  return kept.count;
}

// The score-weighted mean of a cluster's boxes. Doubles, since a cluster may be every anchor.
struct Blend {
  double x1 = 0, y1 = 0, x2 = 0, y2 = 0, weight = 0;

  __device__ void add(float4 box, float score) {
    const double share = fmaxf(score, 0.0f);
    x1 += share * box.x, y1 += share * box.y, x2 += share * box.z, y2 += share * box.w;
    weight += share;
  }

  __device__ float4 mean() const {
    return make_float4(x1 / weight, y1 / weight, x2 / weight, y2 / weight);
  }
};
