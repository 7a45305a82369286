#include "../kernel/output.cuh"

using Key = unsigned long long;
constexpr int IN_CHUNKS = ceil_div(CANDIDATES, 8), TURNS = ceil_div(IN_CHUNKS, TEAM);
constexpr int TEAMS = THREADS / TEAM, KEY_BITS = 49;
constexpr bool SHORT = IN_CHUNKS <= 16;
constexpr int ROOM = SHORT ? CANDIDATES : PICKED + PICKED / 8;  // for the finalists

// Keys differ, none is 0, and the better candidate has the larger.
__device__ __forceinline__ Key key_of(float value, int index) {
  const unsigned bits = __float_as_uint(value + 0.0f);
  return Key(bits >> 31 ? ~bits : bits | 1u << 31) << 17 | (65536 - index);
}
__device__ __forceinline__ int index_in(Key key) { return 65536 - int(key & 0x1FFFF); }
__device__ __forceinline__ float value_in(Key key) {
  const unsigned bits = key >> 17;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// A bound that at least PICKED of the block's keys reach, and at most ROOM. It is found bit by bit.
__device__ __forceinline__ Key find_bound(const Key (&keys)[8 * TURNS], int* counts) {
  Key bound = 0;
  for (int bit = KEY_BITS - 1; bit >= 0; --bit) {
    const Key trial = bound | Key(1) << bit;
    int count = 0;
#pragma unroll
    for (const Key key : keys) count += key >= trial;
    for (int apart = 1; apart < 32; apart *= 2) count += __shfl_xor_sync(~0u, count, apart);
    if (threadIdx.x % 32 == 0) atomicAdd(counts + bit, count);
    __syncthreads();
    if (counts[bit] < PICKED) continue;
    bound = trial;
    if (counts[bit] <= ROOM) break;
  }
  return bound;
}

// TEAM threads own a pixel; a row of blocks, an image. They put the candidates that may be picked
// in shared memory, and the place of each is the number of better ones.
extern "C" __global__ void __launch_bounds__(THREADS)
    top_k(const Inputs inputs, uint4* __restrict__ output, int images) {
  constexpr int PIXELS = OUT_HEIGHT * OUT_WIDTH, HALF = 4 * CHUNKS;
  __shared__ Key by_team[TEAMS][ROOM];
  __shared__ int counts[KEY_BITS + 1];  // the last is of the finalists
  Key* const finalists = by_team[threadIdx.x / TEAM];
  const int member = threadIdx.x % TEAM, wanted = blockIdx.x * TEAMS + threadIdx.x / TEAM;
  const int pixel = min(wanted, PIXELS - 1);
  for (int i = threadIdx.x; i <= KEY_BITS; i += THREADS) counts[i] = 0;
  admit_next_kernel();
  await_earlier_kernels();

  Key keys[8 * TURNS];
  const auto chunk_of = CANDIDATES_OF(blockIdx.y, pixel / OUT_WIDTH, pixel % OUT_WIDTH);
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int chunk = turn * TEAM + member;
    const Lanes values = chunk_of(min(chunk, IN_CHUNKS - 1));
#pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      const int index = 8 * chunk + lane;
      keys[8 * turn + lane] = index < CANDIDATES ? key_of(values.lanes[lane], index) : 0;
      if (SHORT && index < CANDIDATES) finalists[index] = keys[lane];
    }
  }
  __syncthreads();
  if (!SHORT) {
    const Key bound = find_bound(keys, counts);
#pragma unroll
    for (const Key key : keys)
      if (key >= bound) finalists[atomicAdd(counts + KEY_BITS, 1)] = key;
    __syncthreads();
  }

  if (wanted >= PIXELS) return;
  auto* const row = reinterpret_cast<OUT_TYPE*>(output) + 2ll * HALF * (blockIdx.y * PIXELS + pixel);
  const int count = SHORT ? CANDIDATES : counts[KEY_BITS];
  for (int own = member; own < count; own += TEAM) {
    const Key key = finalists[own];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) place += finalists[other] > key;
    if (place < PICKED) row[place] = value_in(key), row[HALF + place] = float(index_in(key));
  }
  for (int spare = PICKED + member; spare < HALF; spare += TEAM) row[spare] = row[HALF + spare] = 0.0f;
}
