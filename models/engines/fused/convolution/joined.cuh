// A depthwise layer that is joined to a convolution, and reads its results from shared memory.
#include "depthwise.cuh"

// A tile of the depthwise output, and the patch of the convolution's results that it needs. The
// patch is moved to lie inside the image, so no work is spent on padding.
struct Patch {
  static constexpr int DOWN = ceil_div(OUT_HEIGHT, TILE_HEIGHT);
  static constexpr int ACROSS = ceil_div(OUT_WIDTH, TILE_WIDTH);
  int image, tile_top, tile_left, top, left;

  static __device__ unsigned tiles(int images) { return images * DOWN * ACROSS; }
  __device__ Patch(unsigned tile, int) {
    image = tile / (DOWN * ACROSS);
    tile_top = tile / ACROSS % DOWN * TILE_HEIGHT;
    tile_left = tile % ACROSS * TILE_WIDTH;
    top = max(min(tile_top * DW_STRIDE_Y - DW_PAD_TOP, HEIGHT - PATCH_HEIGHT), 0);
    left = max(min(tile_left * DW_STRIDE_X - DW_PAD_LEFT, WIDTH - PATCH_WIDTH), 0);
  }
};

template <int THREADS, int BLOCK_CHUNKS>
__device__ __forceinline__ void start_filters(const uint4* filters, int first_chunk, uint4* copy) {
#pragma unroll 1
  for (int index = threadIdx.x; index < FILTER_CHUNKS * BLOCK_CHUNKS; index += THREADS) {
    const int chunk = first_chunk + index % BLOCK_CHUNKS;
    copy_async<false>(copy + index, filters + index / BLOCK_CHUNKS * CHUNKS + chunk,
                      chunk < CHUNKS);
  }
}

// By THREADS consecutive threads. Each keeps to one chunk, so that its filter stays in registers
// from strip to strip.
template <int THREADS, int BLOCK_CHUNKS, int RESULT_PITCH>
__device__ __forceinline__ void filter_results(const uint4* results, const Patch& patch,
                                               int first_chunk, const uint4* filters,
                                               const Inputs& inputs, uint4* output) {
  constexpr int STRIPS_A_PASS = THREADS / BLOCK_CHUNKS;
  const unsigned thread = threadIdx.x % THREADS;
  const int own = thread % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (thread >= STRIPS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
  const Filter<BLOCK_CHUNKS> filter(filters + own);
  const int origin = own - (patch.top * PATCH_WIDTH + patch.left) * RESULT_PITCH;
#pragma unroll 1
  for (unsigned strip = thread / BLOCK_CHUNKS; strip < TILE_HEIGHT / STRIP * TILE_WIDTH;
       strip += STRIPS_A_PASS) {
    const Position at{patch.image, int(patch.tile_top + strip / TILE_WIDTH * STRIP),
                      int(patch.tile_left + strip % TILE_WIDTH), chunk};
    if (at.y >= OUT_HEIGHT || at.x >= OUT_WIDTH) continue;
    if (!filter.HELD) asm volatile("" ::: "memory");  // or the compiler holds them all, and spills
    filter_strip<PATCH_WIDTH * RESULT_PITCH, RESULT_PITCH>(reinterpret_cast<const __half*>(results),
                                                           origin, filter, at, inputs, output);
  }
}
