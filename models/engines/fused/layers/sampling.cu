#include "../kernel/output.cuh"

struct Map {
  int height, width, first_pixel, points;
  int image_pixels, pitch;  // of its tensor
};
constexpr int HEAD_CHUNKS = CHUNKS / HEADS, POINT_CHUNKS = ceil_div(POINTS, 8);
constexpr int ALL_HEADS = OUT_HEIGHT * OUT_WIDTH * HEADS;

// It is unrolled so that the formula's tables of channels are looked up by the compiler.
template <class ChunkOf>
__device__ __forceinline__ void store_points(ChunkOf chunk_of, float (*points)[OWNED], int own) {
#pragma unroll
  for (int chunk = 0; chunk < POINT_CHUNKS; ++chunk) {
    const Lanes some = chunk_of(chunk);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      if (8 * chunk + lane < POINTS) points[8 * chunk + lane][own] = some.lanes[lane];
  }
}

// Adds one point's four neighbours. Those outside the map are read from its edge, with no weight,
// so that no load waits on a branch.
__device__ __forceinline__ void add_sample(Lanes& sums, const uint4* pixels, const Map map, float x,
                                           float y, float weight) {
  x = fminf(fmaxf(x, -2), map.width + 1), y = fminf(fmaxf(y, -2), map.height + 1);
  const float left = floorf(x), top = floorf(y);
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int column = int(left) + corner % 2, row = int(top) + corner / 2;
    const int near_column = min(max(column, 0), map.width - 1);
    const int near_row = min(max(row, 0), map.height - 1);
    const float across = column != near_column ? 0 : corner % 2 ? x - left : 1 - (x - left);
    const float down = row != near_row ? 0 : corner / 2 ? y - top : 1 - (y - top);
    const Lanes value = widen(pixels[(near_row * map.width + near_column) * map.pitch]);
#pragma unroll
    for (int lane = 0; lane < 8; ++lane)
      sums.lanes[lane] = fmaf(value.lanes[lane], across * (down * weight), sums.lanes[lane]);
  }
}

// A block owns OWNED consecutive heads of the queries of one image. First a thread works out the
// columns, the rows or the weights of a head's points, and then it sums one chunk of a head.
extern "C" __global__ void __launch_bounds__(THREADS)
    sampling(const Inputs inputs, uint4* __restrict__ output, int images) {
  __shared__ float points[3][POINTS][OWNED];
  const int image = blockIdx.y, first = blockIdx.x * OWNED;
  admit_next_kernel();
  await_earlier_kernels();

  for (unsigned task = threadIdx.x; task < 3 * OWNED; task += THREADS) {
    const int own = task % OWNED, role = task / OWNED;
    const unsigned index = min(first + own, ALL_HEADS - 1), query = index / HEADS;
    if (role == 0) store_points(COLUMNS_OF(image, query, index % HEADS), points[0], own);
    if (role == 1) store_points(ROWS_OF(image, query, index % HEADS), points[1], own);
    if (role == 2) store_points(WEIGHTS_OF(image, query, index % HEADS), points[2], own);
  }
  __syncthreads();

  for (unsigned task = threadIdx.x; task < OWNED * HEAD_CHUNKS; task += THREADS) {
    const unsigned own = task / HEAD_CHUNKS, query = (first + own) / HEADS;
    if (first + own >= ALL_HEADS) return;
    const int chunk = (first + own) % HEADS * HEAD_CHUNKS + task % HEAD_CHUNKS;
    constexpr Map maps[] = {MAPS};
    Lanes sums{};
    int point = 0;
#pragma unroll
    for (int level = 0; level < sizeof(maps) / sizeof(Map); ++level) {
      const Map map = maps[level];
      const uint4* pixels =
          inputs.at[level] + ((image * map.image_pixels + map.first_pixel) * map.pitch + chunk);
#pragma unroll 4
      for (int i = 0; i < map.points; ++i, ++point)
        add_sample(sums, pixels, map, points[0][point][own], points[1][point][own],
                   points[2][point][own]);
    }
    finish(sums, {image, int(query / OUT_WIDTH), int(query % OUT_WIDTH), chunk}, inputs, output);
  }
}
