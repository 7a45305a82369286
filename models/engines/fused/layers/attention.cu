// Attention by the online softmax: each tile of keys rescales the sums so far by its new maximum.
// A head's depth is filled with zeros to a whole number of the tensor cores' steps of 16.
#include "../kernel/output.cuh"

constexpr int THREADS = 32 * WARPS, TILES = ceil_div(KEYS, TILE);
constexpr int KEY_STEPS = ceil_div(KEY_CHUNKS, 2), VALUE_STEPS = ceil_div(VALUE_CHUNKS, 2);
// An odd number of chunks puts eight consecutive rows in different banks.
constexpr int KEY_ROW = 2 * KEY_STEPS + 1, VALUE_ROW = 2 * VALUE_STEPS + 1;
constexpr int STAGE = TILE * (KEY_ROW + VALUE_ROW);

// Starts copying a tile of tokens to shared memory, with zeros past their ends.
template <int TOKEN_CHUNKS, int ROW, int PITCH>
__device__ __forceinline__ void start_tile(uint4* target, const uint4* tokens, int tile) {
  constexpr unsigned COPIES = TILE * (ROW - 1);
#pragma unroll
  for (unsigned first = 0; first < COPIES; first += THREADS) {
    const unsigned index = first + threadIdx.x;
    if (first + THREADS > COPIES && index >= COPIES) break;
    const int row = index / (ROW - 1), chunk = index % (ROW - 1), token = tile * TILE + row;
    const bool valid = token < KEYS && chunk < TOKEN_CHUNKS;
    copy_async<false>(target + row * ROW + chunk, tokens + (token * PITCH + chunk), valid);
  }
}

// The four lanes of a quad share two rows of a fragment.
template <bool LARGEST>
__device__ __forceinline__ float across_quad(float value) {
#pragma unroll
  for (int apart = 1; apart < 4; apart *= 2) {
    const float other = __shfl_xor_sync(~0u, value, apart);
    value = LARGEST ? fmaxf(value, other) : value + other;
  }
  return value;
}

__device__ __forceinline__ unsigned pack(float low, float high) {
  Chunk chunk;
  chunk.pairs[0] = __floats2half2_rn(low, high);
  return chunk.bits.x;
}

// 16 queries, as tensor-core fragments. A lane holds parts of two rows, 8 apart.
struct Queries {
  const int lane = threadIdx.x % 32;
  unsigned fragments[KEY_STEPS][4];
  float sums[2 * VALUE_STEPS][4] = {};
  float largest[2] = {-1e30f, -1e30f}, totals[2] = {};  // of the scaled scores, and their powers

  __device__ __forceinline__ void load(const uint4* tokens, int first) {
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const int token = min(first + lane / 4 + i % 2 * 8, QUERIES - 1);
      const auto* pairs = reinterpret_cast<const unsigned*>(tokens + (token * QUERY_PITCH + i / 2));
      fragments[i / 4][i % 4] = i / 2 < KEY_CHUNKS ? pairs[lane % 4] : 0;
    }
  }

  // Turns one of the lane's two rows of scores into weights that are at most 1.
  template <int COUNT, int N>
  __device__ __forceinline__ void to_powers(float (&scores)[N][4], int row) {
    float best = -1e30f;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      const int key = i / 2 * 8 + i % 2;
      if (key + 6 >= COUNT && key + lane % 4 * 2 >= COUNT) score = -1e30f;
      best = fmaxf(best, score);
    }
    best = fmaxf(across_quad<true>(best) * LOG2_SCALE, largest[row]);
    const float shrink = quick_exp2(largest[row] - best);
    largest[row] = best;
    float total = 0;
#pragma unroll
    for (int i = 0; i < 4 * VALUE_STEPS; ++i) sums[i / 2][2 * row + i % 2] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      float& score = scores[i / 2][2 * row + i % 2];
      total += score = quick_exp2(fmaf(score, LOG2_SCALE, -best));
    }
    totals[row] = fmaf(totals[row], shrink, total);
  }

  __device__ __forceinline__ void store(uint4* rows) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float share = __fdividef(1.0f, across_quad<false>(totals[row]));
      auto* pairs = reinterpret_cast<unsigned*>(rows + (lane / 4 + 8 * row) * VALUE_ROW) + lane % 4;
#pragma unroll
      for (int chunk = 0; chunk < VALUE_CHUNKS; ++chunk)
        pairs[4 * chunk] = pack(sums[chunk][2 * row] * share, sums[chunk][2 * row + 1] * share);
    }
  }
};

// Takes in the first COUNT keys and values of a stage. Each is loaded once for all of the warp's
// queries, since shared memory is slower than the tensor cores.
template <int COUNT>
__device__ __forceinline__ void attend(Queries (&queries)[TALL], const uint4* stage) {
  constexpr int GROUPS = ceil_div(COUNT, 16);
  const int lane = threadIdx.x % 32;
  float scores[TALL][2 * GROUPS][4] = {};
  const uint4* keys = stage + ((lane % 8 + lane / 16 * 8) * KEY_ROW + lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < KEY_STEPS; ++step) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      unsigned b[4];
      load_matrices(b, keys, 16 * group * KEY_ROW + 2 * step);
#pragma unroll
      for (int m = 0; m < TALL; ++m) {
        multiply_add(scores[m][2 * group], queries[m].fragments[step], b[0], b[1]);
        multiply_add(scores[m][2 * group + 1], queries[m].fragments[step], b[2], b[3]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * TALL; ++i) queries[i / 2].template to_powers<COUNT>(scores[i / 2], i % 2);

  const uint4* values = stage + (TILE * KEY_ROW + lane % 16 * VALUE_ROW + lane / 16);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    unsigned weights[TALL][4];
#pragma unroll
    for (int i = 0; i < 4 * TALL; ++i) {
      const float* pair = scores[i / 4][2 * group + i / 2 % 2] + i % 2 * 2;
      weights[i / 4][i % 4] = pack(pair[0], pair[1]);
    }
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
      unsigned b[4];
      load_matrices_transposed(b, values, 16 * group * VALUE_ROW + 2 * step);
#pragma unroll
      for (int m = 0; m < TALL; ++m) {
        multiply_add(queries[m].sums[2 * step], weights[m], b[0], b[1]);
        multiply_add(queries[m].sums[2 * step + 1], weights[m], b[2], b[3]);
      }
    }
  }
}

// A warp owns TALL × 16 queries. A block owns WARPS of those, of one head of one image, and shares
// the keys and values, which pass through two stages of shared memory.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention(const Inputs inputs, uint4* __restrict__ output, int images) {
  constexpr int ROWS = 16 * TALL, RESULTS = ROWS * WARPS * VALUE_ROW;
  __shared__ uint4 shared[2 * STAGE > RESULTS ? 2 * STAGE : RESULTS];
  const int head = blockIdx.y, image = blockIdx.z, warp = threadIdx.x / 32;
  const int first = ROWS * (blockIdx.x * WARPS + warp);
  const uint4* keys = inputs.at[1] + (image * KEY_IMAGE + KEY_START);
  const uint4* values = inputs.at[2] + (image * VALUE_IMAGE + VALUE_START);
  const auto start = [&](int tile) {
    uint4* stage = shared + tile % 2 * STAGE;
    start_tile<KEY_CHUNKS, KEY_ROW, KEY_PITCH>(stage, keys, tile);
    start_tile<VALUE_CHUNKS, VALUE_ROW, VALUE_PITCH>(stage + TILE * KEY_ROW, values, tile);
    commit_copies();
  };
  admit_next_kernel();
  await_earlier_kernels();

  start(0);
  Queries queries[TALL];
#pragma unroll
  for (int m = 0; m < TALL; ++m)
    queries[m].load(inputs.at[0] + (image * QUERY_IMAGE + QUERY_START), first + 16 * m);
#pragma unroll 1
  for (int tile = 0; tile < TILES - 1; ++tile) {
    await_copies<0>();
    __syncthreads();  // this tile has landed, and every warp has left the other stage
    start(tile + 1);
    if (first < QUERIES) attend<TILE>(queries, shared + tile % 2 * STAGE);
  }
  await_copies<0>();
  __syncthreads();
  if (first < QUERIES)
    attend<KEYS - (TILES - 1) * TILE>(queries, shared + (TILES - 1) % 2 * STAGE);
  __syncthreads();
  if (first >= QUERIES) return;

  uint4* const rows = shared + ROWS * warp * VALUE_ROW;
#pragma unroll
  for (int m = 0; m < TALL; ++m) queries[m].store(rows + 16 * m * VALUE_ROW);
  __syncwarp();
#pragma unroll
  for (int turn = 0; turn < TALL * VALUE_STEPS; ++turn) {
    const unsigned index = 32 * turn + threadIdx.x % 32;
    const int row = index / VALUE_CHUNKS, chunk = index % VALUE_CHUNKS;
    if (row >= ROWS || first + row >= QUERIES) break;
    const unsigned slot = RESULT_START + (first + row) * RESULT_PITCH + chunk, pixel = slot / CHUNKS;
    const Position at{image, int(pixel / OUT_WIDTH), int(pixel % OUT_WIDTH), int(slot % CHUNKS)};
    finish(rows[row * VALUE_ROW + chunk], at, inputs, output);
  }
}
