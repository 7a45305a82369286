// A block's matrix product: from global memory, through a pipeline in shared memory, to registers.
#include "loader.cuh"
#include "sums.cuh"

// Stores 16 rows of one chunk of fragments, or of two if `paired`, at `results[offset]`.
__device__ __forceinline__ void store_matrices(const Chunk& four, bool paired, uint4* results,
                                               int offset) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  store_rows(four.bits, paired, results + (lane % 16 * RESULT_PITCH + lane / 16), offset);
#else
  __half2* pairs = reinterpret_cast<__half2*>(results + lane / 4 * RESULT_PITCH) + lane % 4;
#pragma unroll
  for (int i = 0; i < (paired ? 4 : 2); ++i)
    pairs[4 * (offset + i % 2 * 8 * RESULT_PITCH + i / 2)] = four.pairs[i];
#endif
}

// One warp's WARP_ROWS × WARP_CHUNKS share of the block's results, as tensor-core fragments of
// 16 rows. With WARPGROUPS, four warps multiply together, and take turns down the rows.
struct Sums {
  static constexpr int TEAM = WARPGROUPS ? 4 : 1, ROW_STEP = 16 * TEAM;
  SUM values[WARP_ROWS / 16][WARP_CHUNKS][4];
  const int lane = threadIdx.x % 32, team = team_index<TEAM>();
  const int team_row = team / WARPS_ACROSS * TEAM * WARP_ROWS;
  const int warp_row = team_row + threadIdx.x / 32 % TEAM * 16;
  const int warp_chunk = team % WARPS_ACROSS * WARP_CHUNKS;

  // The first of this lane's two channels in the warp's chunk n, or in the last if that is beyond.
  __device__ int channel_in(int first_chunk, int n) const {
    const int chunk = first_chunk + warp_chunk + n;
    return 8 * (CHUNKS % BLOCK_CHUNKS ? min(chunk, CHUNKS - 1) : chunk) + lane % 4 * 2;
  }

  __device__ __forceinline__ void reset(const Scaling* scalings, int first_chunk) {
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; ++n) {
      const Scaling scaling = scalings[unsigned(channel_in(first_chunk, n)) / 2];
#pragma unroll
      for (int row = 0; row < WARP_ROWS / 8; ++row)
        start_sums(values[row / 2][n] + row % 2 * 2, scaling);
    }
  }

#if WARPGROUPS
  // Starts adding the products of a whole stage.
  __device__ __forceinline__ void start(const uint4* stage) {
    static_assert(SLICE == 4 || SLICE == 8, "the swizzles are of 64 and 128 bytes");
    const uint4* inputs = stage + team_row * SLICE;
    const uint4* weights = stage + (BLOCK_ROWS * SLICE + 8 * warp_chunk);
    begin_products();
#pragma unroll
    for (int depth = 0; depth < SLICE; depth += 2) {
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        start_product(values[m], {inputs, m * ROW_STEP * SLICE + depth, 1, 8 * SLICE, SLICE},
                      {weights, depth * BLOCK_COLUMNS, BLOCK_COLUMNS, 8, 1});
      }
    }
    commit_products();
  }

  __device__ __forceinline__ void settle() {
    await_products<0>();
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 4 * WARP_CHUNKS; ++i)
      pin(values[i / 4 / WARP_CHUNKS][i / 4 % WARP_CHUNKS][i % 4]);
  }
#else
  // Adds the products of two chunks of a stage's depth.
  __device__ __forceinline__ void add(const uint4* stage, int depth) {
    const uint4* weights = stage + (BLOCK_ROWS * INPUT_PITCH + lane / 8 % 2 * BLOCK_COLUMNS +
                                    8 * warp_chunk + lane % 8);
    // Weights come two chunks of columns at a time; an odd last one is loaded twice.
    unsigned b[ceil_div(WARP_CHUNKS, 2)][4];
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; n += 2) {
      const bool paired = n + 1 < WARP_CHUNKS;
      load_matrices(b[n / 2], weights + (paired ? lane / 16 * 8 : 0),
                    depth * BLOCK_COLUMNS + 8 * n);
    }
    const uint4* inputs = stage + input_slot(warp_row + lane % 16, depth + lane / 16);
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 16; ++m) {
      unsigned a[4];
      load_matrices(a, inputs, 16 * m * INPUT_PITCH);
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; ++n) {
        multiply_add(values[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  __device__ void settle() {}
#endif

  // If INT8, `scalings` has those of the block's channels.
  __device__ void activate_into(uint4* results, const Scaling* scalings, int first_chunk,
                                const Inputs& inputs) const {
    results += warp_row * RESULT_PITCH + (FLOAT_RESULTS ? 2 : 1) * warp_chunk;
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; n += 2) {
      const bool paired = n + 1 < WARP_CHUNKS;
      Scaling scaling[2];
#pragma unroll
      for (int i = 0; i < INT8 * (1 + paired); ++i)
        scaling[i] = scalings[4 * (warp_chunk + n + i) + lane % 4];
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        Chunk four;
#pragma unroll
        for (int i = 0; i < (paired ? 4 : 2); ++i) {
          const float2 pair = scaled(values[m][n + i / 2] + i % 2 * 2, scaling[i / 2]);
          const int first = channel_in(first_chunk, n + i / 2);
          if (FLOAT_RESULTS) {
            uint4* row = results + (m * ROW_STEP + i % 2 * 8 + lane / 4) * RESULT_PITCH;
            reinterpret_cast<float2*>(row)[4 * (n + i / 2) + lane % 4] = make_float2(
                activate(pair.x, first, inputs), activate(pair.y, first + 1, inputs));
          } else {
            four.pairs[i] = activate_to_halves(pair, first, inputs);
          }
        }
        if (!FLOAT_RESULTS) store_matrices(four, paired, results, m * ROW_STEP * RESULT_PITCH + n);
      }
    }
  }
};

// Multiplies one slice. With REFILL, it also starts the copies of the one AHEAD, while the tensor
// cores have work.
template <bool REFILL>
__device__ __forceinline__ void multiply_slice(unsigned slice, const Loader& loader, uint4* stages,
                                               Sums& sums) {
  uint4* stage = stages + slice % STAGES * STAGE_SIZE;
  Copies copies;
  const auto refill = [&](int part, int parts) {
    uint4* free = stages + (slice + AHEAD) % STAGES * STAGE_SIZE;
    if (REFILL) loader.start_input(copies, slice + AHEAD, free, part, parts);
    if (REFILL) loader.start_weights(copies, slice + AHEAD, free, part, parts);
  };
  if (GATED) loader.await_and_gate(slice, stage);
  await_copies<AHEAD - 1>();
#if WARPGROUPS
  show_copies_to_products();
  await_products<STAGES - 1 - AHEAD>();
  __syncthreads();  // this slice has landed, and every warp has left the stage to be refilled
  sums.start(stage);
  refill(0, 1);
#else
  __syncthreads();
#pragma unroll
  for (int part = 0; part < SLICE / 2; ++part) {
    sums.add(stage, 2 * part);
    refill(part, STAGES == 2 ? 1 : SLICE / 2);
  }
#endif
  copies.release();
  commit_copies();
}

// The whole depth, once the first AHEAD slices are on their way.
__device__ __forceinline__ void multiply(const Loader& loader, uint4* stages, Sums& sums) {
  constexpr int REFILLS = SLICES < AHEAD ? 0 : SLICES - AHEAD;
  // Taller warps have no registers to spare, and longer loops take too long to compile.
  constexpr int UNROLL = WARP_ROWS <= 64 && SLICES <= 12 && !WARPGROUPS ? 12 : 1;
#pragma unroll UNROLL
  for (int slice = 0; slice < REFILLS; ++slice) multiply_slice<true>(slice, loader, stages, sums);
#pragma unroll UNROLL
  for (int slice = REFILLS; slice < SLICES; ++slice)
    multiply_slice<false>(slice, loader, stages, sums);
  sums.settle();
}
