// A warpgroup's sums, and their way from registers to global memory.
#include "../../kernel/output.cuh"
#include "../sums.cuh"
#include "tile.cuh"

// In each 8 columns of a product, a lane gets 2. So the weights' columns are reordered, in groups
// of GROUP chunks, to give it 2·GROUP consecutive channels: a whole chunk where GROUP is 4.
// Results for a depthwise layer go through shared memory, and need no such order.
constexpr int COLUMNS = 8 * WARP_CHUNKS;
constexpr int GROUP = DEPTHWISE ? 1 : WARP_CHUNKS % 4 == 0 ? 4 : WARP_CHUNKS % 2 == 0 ? 2 : 1;

__device__ __forceinline__ unsigned channel_of(unsigned column) {
  const unsigned chunk = column / 8, lane = column % 8 / 2;
  return chunk / GROUP * 8 * GROUP + lane * 2 * GROUP + chunk % GROUP * 2 + column % 2;
}

// Each of four lanes has its share of 4 / GROUP rows, and trades that for a whole chunk of one.
__device__ __forceinline__ void gather_chunk(Chunk& value) {
  unsigned* words = &value.bits.x;
#pragma unroll
  for (int apart = GROUP; apart < 4; apart *= 2) {
    const bool upper = threadIdx.x & apart / GROUP;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & apart) continue;
      const unsigned sent = upper ? words[low] : words[low + apart];
      const unsigned received = __shfl_xor_sync(~0u, sent, apart / GROUP);
      words[low] = upper ? received : words[low];
      words[low + apart] = upper ? words[low + apart] : received;
    }
  }
}

struct Sums {
  // A lane has two rows of each part, 8 apart. A step stores one chunk from each lane.
  static constexpr int ROWS_A_STEP = 4 / GROUP, STEPS_A_GROUP = 2 * PARTS / ROWS_A_STEP;
  static constexpr int STEPS = WARP_CHUNKS / GROUP * STEPS_A_GROUP;
  static_assert(DEPTHWISE || 2 * PARTS % ROWS_A_STEP == 0, "odd chunks need parts in pairs");

  SUM values[PARTS][WARP_CHUNKS][4];

  // `scalings` are in the order of the columns.
  __device__ __forceinline__ void reset(const Scaling* scalings) {
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; ++n) {
      const Scaling scaling = scalings[4 * n + threadIdx.x % 4];
#pragma unroll
      for (int row = 0; row < 2 * PARTS; ++row)
        start_sums(values[row / 2][n] + row % 2 * 2, scaling);
    }
  }

  // Starts adding the products of a stage. An instruction takes its two chunks in the order of
  // their addresses, and the weights were stored to match.
  __device__ __forceinline__ void start(const uint4* stage, const uint4* weights) {
    constexpr int EIGHT_ROWS = (FLAT ? 8 : STRIDE_Y * INPUT_PITCH) * ROW_CHUNKS;
    begin_products();
#pragma unroll
    for (int depth = 0; depth < STAGE_DEPTH; depth += 2) {
      const int first = min(depth_slot(depth), depth_slot(depth + 1));
      const int second = max(depth_slot(depth), depth_slot(depth + 1));
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const int down = part / PARTS_ACROSS, across = part % PARTS_ACROSS;
        const int corner = 8 * (down * EIGHT_ROWS + across * ROW_CHUNKS);
        start_product(values[part], {stage, corner + first, second - first, EIGHT_ROWS, ROW_CHUNKS},
                      {weights, depth * COLUMNS, COLUMNS, 8, 1});
      }
    }
    commit_products();
  }

  __device__ __forceinline__ void settle() {
    await_products<0>();
#pragma unroll
    for (int i = 0; i < 4 * PARTS * WARP_CHUNKS; ++i)
      pin(values[i / 4 / WARP_CHUNKS][i / 4 % WARP_CHUNKS][i % 4]);
  }

  // This lane's two channels of chunk n, in one of its rows.
  __device__ __forceinline__ __half2 activated(int row, int n, const Scaling* scalings,
                                               int first_chunk, const Inputs& inputs) const {
    const int column = 8 * n + threadIdx.x % 4 * 2;
    const int channel = min(int(8 * first_chunk + channel_of(column)), 8 * CHUNKS - 2);
    const float2 pair = scaled(values[row / 2][n] + row % 2 * 2, scalings[column / 2]);
    return activate_to_halves(pair, channel, inputs);
  }

#if DEPTHWISE
  static constexpr int RESULT_PITCH = WARP_CHUNKS | 1;
  static_assert(64 * PARTS * RESULT_PITCH <= STAGE_SIZE, "the results replace a stage");

  __device__ __forceinline__ void activate_into(uint4* results, const Scaling* scalings,
                                                int first_chunk, const Inputs& inputs) const {
    const unsigned lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    uint4* own = results + ((row * RESULT_COLUMNS + lane % 8) * RESULT_PITCH + lane / 16);
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; n += 2) {
      const bool paired = n + 1 < WARP_CHUNKS;
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        Chunk four;
#pragma unroll
        for (int i = 0; i < (paired ? 4 : 2); ++i)
          four.pairs[i] = activated(2 * part + i % 2, n + i / 2, scalings, first_chunk, inputs);
        const int corner = 8 * (part / PARTS_ACROSS * RESULT_COLUMNS + part % PARTS_ACROSS);
        store_rows(four.bits, paired, own, corner * RESULT_PITCH + n);
      }
    }
  }
#else
  // The steps go in batches, so that the loads of a formula's terms need not wait for stores.
  __device__ __forceinline__ void finish(const Tile& tile, const Scaling* scalings, int first_chunk,
                                         const Inputs& inputs, uint4* output) const {
    const unsigned lane = threadIdx.x % 4;
    const unsigned pixel = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int first = 0; first < STEPS; first += STORE_BATCH) {
      Chunk results[STORE_BATCH];
      Position at[STORE_BATCH];
      bool exists[STORE_BATCH];
#pragma unroll
      for (int i = 0; i < STORE_BATCH && first + i < STEPS; ++i) {
        const int first_row = (first + i) % STEPS_A_GROUP * ROWS_A_STEP;
        const int n = (first + i) / STEPS_A_GROUP * GROUP;
        const unsigned row = first_row + lane % ROWS_A_STEP;
        const int chunk = first_chunk + n + lane / ROWS_A_STEP;
        at[i].chunk = CHUNKS % WARP_CHUNKS ? min(chunk, CHUNKS - 1) : chunk;
        exists[i] = tile.locate(row / 2, pixel + row % 2 * 8, at[i]) && at[i].chunk == chunk;
        Chunk own;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          own.pairs[j] =
              activated(first_row + j / GROUP, n + j % GROUP, scalings, first_chunk, inputs);
        gather_chunk(own);
        results[i] = with_formula(own, at[i], inputs);
      }
#pragma unroll
      for (int i = 0; i < STORE_BATCH && first + i < STEPS; ++i)
        if (exists[i]) store(results[i], output_slot(at[i]), output);
    }
  }
#endif
};
