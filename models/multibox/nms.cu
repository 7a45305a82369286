// Second stage of multibox detection: top-k, sort, box decoding and NMS.
//
// Greedy NMS needs candidates in order, but only until max_detections are kept. So a block works
// in rounds: select the best few hundred that are left, sort and decode those alone, and walk them.
// A photo takes one round; a head where everything passes takes more rounds, and no more memory.

#include "decode.cuh"
#include "greedy.cuh"
#include "select.cuh"

constexpr int ROUND_ANCHORS = 256;
constexpr int ROUND_CANDIDATES = 512;
constexpr int WARPS = NMS_THREADS / WARP;
constexpr int WARP_ROWS = 2;
constexpr Key LOWEST_KEY = 1;
static_assert(WARPS == WARP && MAX_KEPT <= NMS_THREADS, "a warp a candidate, a thread a kept box");

struct Round {
  float4 boxes[ROUND_CANDIDATES];  // of `sorted`
  Key anchors[ROUND_ANCHORS];      // the best key left in each of the round's anchors
  Key candidates[ROUND_CANDIDATES];
  Key sorted[ROUND_CANDIDATES];
};

// Shares the round's anchors among the warps, which call `work(anchors)` on a few at a time.
template <class Work>
__device__ void for_anchors(const Head& head, const Round& round, int count, Work work) {
  for (int first = threadIdx.x / WARP; first < count; first += WARPS * WARP_ROWS) {
    int anchors[WARP_ROWS];
#pragma unroll
    for (int i = 0; i < WARP_ROWS; ++i) {
      const int place = first + i * WARPS;
      anchors[i] = place < count ? anchor_of(head, round.anchors[place]) : -1;
    }
    work(anchors);
  }
}

__device__ inline void sort_and_decode(const Head& head, const Rule& rule, const BoxRows& boxes,
                                       Round& round, const Key* keys, int count) {
  if (threadIdx.x < count) {
    const Key key = keys[threadIdx.x];
    const float4 encoding = load_encoding(head, boxes, anchor_of(head, key));
    const float4 anchor = ((const float4*)head.anchors)[anchor_of(head, key)];
    const int rank = rank_among(keys, count, key);
    round.sorted[rank] = key;
    round.boxes[rank] = decode_box(head, rule, encoding, anchor_of(head, key), anchor);
  }
  __syncthreads();
}

// A block owns one input. A warp owns a candidate of each NMS step, and a thread one kept box.
extern "C" __global__ void __launch_bounds__(NMS_THREADS) nms(Head head, Run run) {
  const long long input = blockIdx.x;
  const ScoreRows scores = scores_of(head, run, input);
  const BoxRows& boxes = scores.boxes;
  const int coordinates = EXTENDED ? 2 * head.keypoints : 0;
  const auto own_row = [&] { return row_at((void*)run.detections, input * run.stride + threadIdx.x, coordinates); };
  const float* thresholds = (const float*)run.thresholds + input * head.columns;
  __shared__ Round round;
  __shared__ Greedy kept;
  __shared__ Selection selection;
  __shared__ Rule rule;  // a block this large has no registers to spare for it
  if (threadIdx.x == 0) rule = ((const Rule*)run.rules)[input];
  __syncthreads();
  const bool per_class = rule.nms == NMS_PER_CLASS, weighted = rule.nms == NMS_WEIGHTED;
  Key* best_keys = (Key*)head.best_keys + input * head.anchor_count;

  int* seen = per_class && rule.top_k ? (int*)head.seen + blockIdx.x * head.columns : nullptr;
  for (int c = threadIdx.x; seen && c < head.columns; c += NMS_THREADS) seen[c] = 0;
  const auto threshold_of = [&](int column) {
    return seen && seen[column] >= rule.top_k ? infinity() : thresholds[column];
  };

  int kept_count = 0;
  int allowance = !per_class && rule.top_k ? rule.top_k : head.anchor_count;
  Blend blend;
  // Clusters go on growing once their number is fixed.
  const auto wants_more = [&] { return weighted || kept_count < rule.max_detections; };

  // A round walks every candidate from `floor` up to, and not including, `ceiling`.
  for (Key ceiling = ~Key(0);;) {
    Key floor = LOWEST_KEY;
    const int anchor_count = take_best(selection, round.anchors, ROUND_ANCHORS, floor, [&](auto visit) {
#pragma unroll 2
      for (int anchor = threadIdx.x; anchor < head.anchor_count; anchor += NMS_THREADS) {
        const Key key = best_keys[anchor];
        if (key && key < ceiling) visit(key);
      }
    });

    int count = anchor_count;
    if (per_class) {  // no other anchor has a key that reaches the floor
      count = take_best(selection, round.candidates, ROUND_CANDIDATES, floor, [&](auto visit) {
        for_anchors(head, round, anchor_count, [&](const int(&anchors)[WARP_ROWS]) {
          read_rows(head, scores, anchors, score_of(floor), threshold_of, [&](int, const Key* keys) {
#pragma unroll
            for (int c = 0; c < LANE_COLUMNS; ++c) {
              if (keys[c] >= floor && keys[c] < ceiling) visit(keys[c]);
            }
          });
        });
      });
    }
    sort_and_decode(head, rule, boxes, round, per_class ? round.candidates : round.anchors, count);
    if (!per_class) {
      count = min(count, allowance);
      allowance -= count;
    }

    for (int first = 0; first < count && wants_more(); first += WARP) {
      const int step = min(count - first, WARP);
      kept_count = greedy_step(head, rule, kept, kept_count, round.sorted + first,
                               round.boxes + first, step, seen);
      for (int i = 0; weighted && threadIdx.x < kept_count && i < step; ++i) {
        if (kept.clusters[i] != threadIdx.x) continue;
        const Key key = round.sorted[first + i];
        const bool opens = blend.weight == 0;
        blend.add(round.boxes[first + i], score_of(key));
        if (!coordinates || !(score_of(key) > 0)) continue;
        float* means = (float*)(own_row() + 1);  // the keypoints' running means stay in the answer
        const float share = score_of(key) / float(blend.weight);
        for (int c = 0; c < coordinates; ++c) {
          const float value = keypoint_coordinate(head, boxes, anchor_of(head, key), c);
          means[c] = opens ? value : means[c] + share * (value - means[c]);
        }
      }
    }
    if (floor == LOWEST_KEY || !allowance || !wants_more()) break;

    ceiling = floor;
    if (per_class) {
      for_anchors(head, round, anchor_count, [&](const int(&anchors)[WARP_ROWS]) {
        const Key next = best_of_rows(head, scores, anchors, ceiling, threshold_of);
#pragma unroll
        for (int i = 0; i < WARP_ROWS; ++i) {
          if (threadIdx.x % WARP == i && anchors[i] >= 0) best_keys[anchors[i]] = next;
        }
      });
    }
  }

  if (threadIdx.x < kept_count) {
    const Key key = kept.keys[threadIdx.x];
    const float4 box = to_pixels(blend.weight > 0 ? blend.mean() : kept.boxes[threadIdx.x], rule);
    *own_row() = Detection{{box.x, box.y, box.z, box.w}, score_of(key), (unsigned short)column_of(head, key), 0};
    float* points = (float*)(own_row() + 1);
    for (int c = 0; c < coordinates; ++c) {
      const float value = blend.weight > 0 ? points[c] : keypoint_coordinate(head, boxes, anchor_of(head, key), c);
      points[c] = __fmul_rn(value, rule.scale[c % 2]) + rule.origin[c % 2];
    }
  }
  if (threadIdx.x == 0) ((int*)run.counts)[input] = kept_count;
}
