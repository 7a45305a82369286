// One image's answer from those of its regions or tiles. host_merge.py is its reference, and
// gives the rules.

#include "boxes.cuh"

constexpr int STAGED = 256;  // candidates in shared memory at a time
constexpr int NOBODY = MAX_KEPT;
constexpr float UNCUT = 1e30f;

// The answers of one group's inputs, each best first.
struct Parts {
  const Detection* rows;
  const int* counts;
  int count, stride, coordinates;

  __device__ const Detection* row(int index) const { return row_at(rows, index, coordinates); }

  // How many of a part come before a box of `score` from part `own`. Earlier parts win ties.
  __device__ int ahead_in(int part, int own, float score) const {
    int low = 0, high = counts[part];
    while (low < high) {
      const int middle = (low + high) / 2;
      const float other = row(part * stride + middle)->score;
      if (other > score || (other == score && part < own)) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  __device__ Detection at(int index) const {
    Detection found = *row(index);
    found.crop = index / stride;
    return found;
  }
};

// Fills `order` with the indices of all the boxes, best first, and returns how many there are.
__device__ inline int sort_parts(const Parts& parts, int* order) {
  for (int index = threadIdx.x; index < parts.count * parts.stride; index += blockDim.x) {
    const int own = index / parts.stride;
    int rank = index % parts.stride;
    if (rank >= parts.counts[own]) continue;
    for (int part = 0; part < parts.count; ++part) {
      if (part != own) rank += parts.ahead_in(part, own, parts.row(index)->score);
    }
    order[rank] = index;
  }
  int total = 0;
  for (int part = 0; part < parts.count; ++part) total += parts.counts[part];
  __syncthreads();
  return total;
}

struct Piece {
  Detection found;
  float horizon[4];  // on each side, its tile's edge if that cuts it; else beyond every pixel
  int source;        // the row that has its keypoints
  bool competes;
};

__device__ inline float outward(float coordinate, int side) { return side < 2 ? -coordinate : coordinate; }

__device__ inline bool fits_in(const Detection& found, const Rule& tile) {
  bool fits = true;
  for (int side = 0; side < 4; ++side) {
    fits &= outward(found.box[side], side) <= outward(tile.window[side], side);
  }
  return fits;
}

// `rules` are those of the whole frame and then of its tiles.
__device__ inline Piece piece_of(const Parts& parts, int index, const Rule* rules) {
  const Detection found = parts.at(index);
  Piece piece{found, {}, index, true};
  for (int tile = 1; found.crop == 0 && tile < parts.count; ++tile) piece.competes &= !fits_in(found, rules[tile]);
  const float* window = rules[found.crop].window;
  for (int side = 0; side < 4; ++side) {
    const float margin = __fmul_rn(window[side % 2 + 2] - window[side % 2], CUT_MARGIN);
    const bool cut = fabsf(found.box[side] - window[side]) <= margin && window[side] != rules[0].window[side];
    piece.horizon[side] = cut ? window[side] : outward(UNCUT, side);
  }
  return piece;
}

__device__ inline float shown_iou(const Piece& a, const Piece& b) {
  return iou(intersection(box_from(a.found.box), box_from(b.horizon)),
             intersection(box_from(b.found.box), box_from(a.horizon)));
}

__device__ inline void grow(Piece& kept, const Piece& part) {
  if (part.found.score < kept.found.score * GROWTH_SCORE) return;
  bool grown = false, whole = true;
#pragma unroll
  for (int side = 0; side < 4; ++side) {
    whole &= outward(part.horizon[side], side) == UNCUT;
    if (outward(part.found.box[side], side) <= outward(kept.horizon[side], side)) continue;
    kept.found.box[side] = part.found.box[side];
    kept.horizon[side] = part.horizon[side];
    grown = true;
  }
  if (grown && whole) kept.source = part.source;
}

// Candidates go one at a time, since each may change the box that the next is compared with.
// Returns how many are kept; thread k is left with the k-th in `kept`.
__device__ inline int join_tiles(const Parts& parts, const int* order, int total, const Rule* rules,
                                 Piece& kept) {
  __shared__ Piece staged[STAGED];
  __shared__ int owners[STAGED];
  const Rule rule = rules[0];
  const float threshold = rule.iou_threshold < 1.0f ? rule.iou_threshold : IOU_WITHOUT_NMS;
  int kept_count = 0;
  for (int first = 0; first < total; first += STAGED) {
    const int size = min(total - first, STAGED);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      staged[i] = piece_of(parts, order[first + i], rules);
      owners[i] = NOBODY;
    }
    __syncthreads();
    for (int i = 0; i < size; ++i) {
      const Piece& next = staged[i];
      if (!next.competes) continue;
      if (threadIdx.x < kept_count && (!within_class(rule) || kept.found.column == next.found.column) &&
          shown_iou(kept, next) > threshold) {
        atomicMin(&owners[i], (int)threadIdx.x);
      }
      __syncthreads();
      if (owners[i] == threadIdx.x) grow(kept, next);
      if (owners[i] == NOBODY && kept_count < rule.max_detections && threadIdx.x == kept_count++) kept = next;
    }
    __syncthreads();
  }
  return kept_count;
}

// A block owns one group, and a thread one box of its answer; there are at least `stride` threads.
extern "C" __global__ void __launch_bounds__(MAX_KEPT)
    merge(const Group* groups, const Rule* rules, const Detection* rows, const int* counts,
          long long stride, long long keypoints, int* orders, Detection* merged, int* merged_counts) {
  const Group group = groups[blockIdx.x];
  const int coordinates = 2 * keypoints;
  const Parts parts{row_at(rows, group.first * stride, coordinates), counts + group.first, group.count,
                    (int)stride, coordinates};
  int* order = orders + group.first * stride;
  const int total = sort_parts(parts, order);
  int count = min(total, rules[group.first].max_detections);
  Piece kept;
  if (group.tiled && group.count > 1) count = join_tiles(parts, order, total, rules + group.first, kept);
  else if (threadIdx.x < count) kept.found = parts.at(kept.source = order[threadIdx.x]);
  if (threadIdx.x < count) {
    Detection* row = row_at(merged, blockIdx.x * stride + threadIdx.x, coordinates);
    write_row(row, kept.found, parts.row(kept.source), coordinates);
  }
  if (threadIdx.x == 0) merged_counts[blockIdx.x] = count;
}
