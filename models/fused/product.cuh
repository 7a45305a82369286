// A block's matrix product: from global memory, through a pipeline in shared memory, to registers.
#include "block.cuh"
#include "ptx.cuh"

// Copies slices of the depth to shared memory. A thread keeps to one chunk of the slice, in every
// ROWS_A_PASS-th row.
struct Loader {
  static constexpr int ROWS_A_PASS = THREADS / SLICE;
  static constexpr int PASSES = ceil_div(BLOCK_ROWS, ROWS_A_PASS);
  const uint4 *input, *weights;
  int first_column;
  int ys[PASSES], xs[PASSES], corners[PASSES];  // where each row's window starts in the input
  bool exists[PASSES];

  __device__ Loader(const uint4* input, const uint4* weights, const Rows& rows, int first_chunk)
      : input(input), weights(weights), first_column(8 * first_chunk) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Pixel pixel = rows[threadIdx.x / SLICE + pass * ROWS_A_PASS];
      ys[pass] = pixel.y * STRIDE_Y - PAD_TOP;
      xs[pass] = pixel.x * STRIDE_X - PAD_LEFT;
      corners[pass] = ((pixel.image * IN_HEIGHT + ys[pass]) * IN_WIDTH + xs[pass]) * IN_CHUNKS;
      exists[pass] = pixel.exists;
    }
  }

  __device__ void start(int slice, uint4* stage) const {
    const unsigned chunk = threadIdx.x % SLICE, depth = slice * SLICE + chunk;
    const int tap = POINTWISE ? 0 : depth / IN_CHUNKS;
    const int dy = tap / KERNEL_WIDTH, dx = tap % KERNEL_WIDTH;
    const int offset = depth + dy * (IN_WIDTH - KERNEL_WIDTH) * IN_CHUNKS;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = threadIdx.x / SLICE + pass * ROWS_A_PASS;
      if (THREADS % SLICE != 0 && threadIdx.x >= ROWS_A_PASS * SLICE) break;
      if ((pass + 1) * ROWS_A_PASS > BLOCK_ROWS && row >= BLOCK_ROWS) break;
      const bool inside =
          POINTWISE || (unsigned(ys[pass] + dy) < IN_HEIGHT && unsigned(xs[pass] + dx) < IN_WIDTH);
      const bool valid = exists[pass] && inside && (DEPTH % SLICE == 0 || depth < DEPTH);
      copy_async<!POINTWISE>(stage + input_slot(row, chunk), input + (corners[pass] + offset),
                             valid);
    }
#pragma unroll
    for (int first = 0; first < SLICE * BLOCK_COLUMNS; first += THREADS) {
      const unsigned index = first + threadIdx.x;
      if (first + THREADS > SLICE * BLOCK_COLUMNS && index >= SLICE * BLOCK_COLUMNS) break;
      const int row = slice * SLICE + index / BLOCK_COLUMNS;
      const int column = first_column + index % BLOCK_COLUMNS;
      const bool valid = (DEPTH % SLICE == 0 || row < DEPTH) &&
                         (CHUNKS % BLOCK_CHUNKS == 0 || column < 8 * CHUNKS);
      copy_async<false>(stage + BLOCK_ROWS * INPUT_PITCH + index,
                        weights + (row * (8 * CHUNKS) + column), valid);
    }
  }
};

// One warp's WARP_ROWS × WARP_CHUNKS share of the block's results, as tensor-core fragments.
struct Sums {
  float values[WARP_ROWS / 16][WARP_CHUNKS][4];
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_chunk = threadIdx.x / 32 % WARPS_ACROSS * WARP_CHUNKS;

  __device__ Sums(const float2* biases, int first_chunk) {
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; ++n) {
      const int chunk = first_chunk + warp_chunk + n;
      const int existing = CHUNKS % BLOCK_CHUNKS ? min(chunk, CHUNKS - 1) : chunk;
      const float2 bias = biases[4 * existing + lane % 4];
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        values[m][n][0] = values[m][n][2] = bias.x;
        values[m][n][1] = values[m][n][3] = bias.y;
      }
    }
  }

  __device__ void add(const uint4* stage) {
    const uint4* weights = stage + BLOCK_ROWS * INPUT_PITCH + 8 * warp_chunk + lane % 8;
#pragma unroll
    for (int depth = 0; depth < SLICE; depth += 2) {
      // Weights come two chunks of columns at a time; an odd last one is loaded twice.
      unsigned b[ceil_div(WARP_CHUNKS, 2)][4];
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; n += 2) {
        const int chunk = n + 1 < WARP_CHUNKS ? n + lane / 16 : n;
        load_matrices(b[n / 2], weights + (depth + lane / 8 % 2) * BLOCK_COLUMNS + 8 * chunk);
      }
      const uint4* inputs = stage + input_slot(warp_row + lane % 16, depth + lane / 16);
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        unsigned a[4];
        load_matrices(a, inputs + 16 * m * INPUT_PITCH);
#pragma unroll
        for (int n = 0; n < WARP_CHUNKS; ++n) {
          multiply_add(values[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ void activate_into(uint4* results) const {
    __half2* pairs =
        reinterpret_cast<__half2*>(results + (warp_row + lane / 4) * RESULT_PITCH + warp_chunk) +
        lane % 4;
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row += 8) {
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; ++n) {
        const float* pair = values[row / 16][n] + row / 8 % 2 * 2;
        pairs[4 * (row * RESULT_PITCH + n)] =
            LOW == 0 ? clamp_pair(round_relu(pair[0], pair[1]), -HALF_MAX, HIGH)
                     : clamp_pair(__floats2half2_rn(pair[0], pair[1]), LOW, HIGH);
      }
    }
  }
};
