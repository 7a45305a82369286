// A block takes the best few of any number of keys, in fixed shared memory.
//
// The keys are never stored. `each(visit)` has the block's threads call `visit(key)` once for every
// key, and is run as often as needed. All threads of the block call these functions together.

#include "keys.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int BINS = 1 << DIGIT_BITS;

struct Selection {
  int histogram[BINS];
  int count;
  int straddling;  // the bin that holds the first key past the limit
};

// Run by one warp: finds the straddling bin, and counts the keys above it.
__device__ inline void find_straddling_bin(Selection& selection, int above, int limit) {
  constexpr int SHARE = BINS / WARP;
  const int lane = threadIdx.x;
  const int top = BINS - 1 - lane * SHARE;
  int own = 0;
  for (int i = 0; i < SHARE; ++i) own += selection.histogram[top - i];
  int through = own;
  for (int step = 1; step < WARP; step *= 2) {
    const int higher = __shfl_up_sync(ALL_LANES, through, step);
    if (lane >= step) through += higher;
  }
  above += through - own;
  if (above <= limit && above + own > limit) {
    int bin = top;
    while (above + selection.histogram[bin] <= limit) above += selection.histogram[bin--];
    selection.straddling = bin;
    selection.count = above;
  }
}

// Of more than `limit` keys, a bound that between limit / 2 and limit of them reach. Radix
// selection; keys are distinct, so the last digit always settles it.
template <class Each>
__device__ Key bound_of_best(Selection& selection, int limit, Each each) {
  Key low = 0;
  int above = 0;
  for (int shift = 64 - DIGIT_BITS;; shift -= DIGIT_BITS) {
    if (threadIdx.x < BINS) selection.histogram[threadIdx.x] = 0;
    __syncthreads();
    each([&](Key key) {
      const Key bin = (key - low) >> shift;
      if (key >= low && bin < BINS) atomicAdd(&selection.histogram[bin], 1);
    });
    __syncthreads();
    if (threadIdx.x < WARP) find_straddling_bin(selection, above, limit);
    __syncthreads();
    above = selection.count;
    low += Key(selection.straddling) << shift;
    if (above >= limit / 2) return low + (Key(1) << shift);
  }
}

// Copies the keys from `floor` up into `taken`, unordered, and returns how many. If more than
// `limit` reach the floor, it is raised first.
template <class Each>
__device__ int take_best(Selection& selection, Key* taken, int limit, Key& floor, Each each) {
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) selection.count = 0;
    __syncthreads();
    each([&](Key key) {
      if (key < floor) return;
      const int place = atomicAdd(&selection.count, 1);
      if (place < limit) taken[place] = key;
    });
    __syncthreads();
    const int count = selection.count;
    if (count <= limit) return count;
    floor = bound_of_best(selection, limit, each);
  }
}

// How many of `keys` are better than `key`: its place once they are sorted.
__device__ inline int rank_among(const Key* keys, int count, Key key) {
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += keys[i] > key;
  return rank;
}
