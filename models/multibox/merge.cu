// One image's answer from those of its regions or tiles. host_merge.py is its reference.

#include "boxes.cuh"
#include "keys.cuh"

static_assert(MERGE_THREADS == WARP * WARP, "a warp for each candidate of a step");

// The answers of one group's inputs, each best first.
struct Parts {
  const Detection* rows;
  const int* counts;
  int count, stride;

  // How many of a part come before a box of `score` from part `own`. Earlier parts win ties.
  __device__ int ahead_in(int part, int own, float score) const {
    int low = 0, high = counts[part];
    while (low < high) {
      const int middle = (low + high) / 2;
      const float other = rows[part * stride + middle].score;
      if (other > score || (other == score && part < own)) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  __device__ Detection at(int index) const {
    Detection found = rows[index];
    found.crop = index / stride;
    return found;
  }
};

// Fills `order` with the indices of all the boxes, best first, and returns how many there are.
__device__ inline int sort_parts(const Parts& parts, int* order) {
  for (int index = threadIdx.x; index < parts.count * parts.stride; index += MERGE_THREADS) {
    const int own = index / parts.stride;
    int rank = index % parts.stride;
    if (rank >= parts.counts[own]) continue;
    for (int part = 0; part < parts.count; ++part) {
      if (part != own) rank += parts.ahead_in(part, own, parts.rows[index].score);
    }
    order[rank] = index;
  }
  int total = 0;
  for (int part = 0; part < parts.count; ++part) total += parts.counts[part];
  __syncthreads();
  return total;
}

__device__ inline bool same_object(const Rule& rule, const Detection& a, const Detection& b) {
  if (within_class(rule) && a.column != b.column) return false;
  return iou(box_from(a.box), box_from(b.box)) > rule.iou_threshold;
}

// A block owns one group, and a warp one candidate of each step of 32.
extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge(const Group* groups, const Rule* rules, const Detection* rows, const int* counts,
          long long stride, int* orders, Detection* merged, int* merged_counts) {
  __shared__ Detection kept[MAX_KEPT], step[WARP];
  __shared__ unsigned clashes[WARP];  // a bit for each better candidate of the step
  __shared__ bool suppressed[WARP];
  __shared__ int kept_after;
  const Group group = groups[blockIdx.x];
  const Rule& rule = rules[group.first];
  const Parts parts{rows + group.first * stride, counts + group.first, group.count, (int)stride};
  int* order = orders + group.first * stride;
  const int total = sort_parts(parts, order), limit = rule.max_detections;
  merged += blockIdx.x * stride;

  if (!group.tiled || group.count == 1) {
    if (threadIdx.x < min(total, limit)) merged[threadIdx.x] = parts.at(order[threadIdx.x]);
    if (threadIdx.x == 0) merged_counts[blockIdx.x] = min(total, limit);
    return;
  }

  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  int kept_count = 0;
  for (int first = 0; first < total && kept_count < limit; first += WARP) {
    const int size = min(total - first, WARP);
    if (threadIdx.x < size) step[threadIdx.x] = parts.at(order[first + threadIdx.x]);
    __syncthreads();
    if (warp < size) {
      bool hit = false;
      for (int k = lane; k < kept_count && !hit; k += WARP) hit = same_object(rule, kept[k], step[warp]);
      hit = __any_sync(ALL_LANES, hit);
      const bool clash = lane < warp && same_object(rule, step[lane], step[warp]);
      const unsigned clashing = __ballot_sync(ALL_LANES, clash);
      if (lane == 0) clashes[warp] = clashing, suppressed[warp] = hit;
    }
    __syncthreads();
    if (warp == 0) {
      // As in greedy.cuh, the only fixed point is the sequential answer.
      const bool eligible = lane < size && !suppressed[lane];
      unsigned chosen = __ballot_sync(ALL_LANES, eligible), before;
      do {
        before = chosen;
        chosen = __ballot_sync(ALL_LANES, eligible && !(clashes[lane] & before));
      } while (chosen != before);
      const int place = kept_count + __popc(chosen & ((1u << lane) - 1));
      if ((chosen >> lane & 1) && place < limit) kept[place] = step[lane];
      if (lane == 0) kept_after = min(kept_count + __popc(chosen), limit);
    }
    __syncthreads();
    kept_count = kept_after;
  }
  if (threadIdx.x < kept_count) merged[threadIdx.x] = kept[threadIdx.x];
  if (threadIdx.x == 0) merged_counts[blockIdx.x] = kept_count;
}
