// Decoded pictures to the network's input by bilinear or nearest-neighbour sampling, straight from
// the decoder's planes. Pixels are blended in the upright frame and only their addresses are
// turned, so every orientation gives the same bits.
#include "picture.cuh"
#include "operators/output.cuh"

// The two stored coordinates that a target row or column blends.
struct __align__(16) Taps {
  unsigned low, high;
  float share;  // of `high`
  int inside;   // the target rectangle
};

// Along an upright axis on which the view covers `extent` stored pixels from `origin`.
__device__ __forceinline__ Taps taps_of(int target, int count, int origin, int extent, bool flip,
                                        Sampling sampling) {
  if (target < 0 || target >= count) return {0, 0, 0.f, false};
  // Whole numbers of 1/(2·count) pixel: a float has too few digits for a very wide picture.
  long long position = (2LL * target + sampling.half_pixel) * extent;
  if (!sampling.nearest) position = max(position - sampling.half_pixel * count, 0LL);
  const int pixel = 2 * count, low = (unsigned long long)position / (unsigned)pixel;
  const int high = min(low + 1, extent - 1), beyond = position - (long long)low * pixel;
  const auto stored = [&](int at) -> unsigned { return origin + (flip ? extent - 1 - at : at); };
  return {stored(low), stored(high), sampling.nearest ? 0.f : (float)beyond / pixel, true};
}

__device__ __forceinline__ float blend(float low, float high, float share) {
  return fmaf(share, high - low, low);
}

// A copy whose layout the compiler knows: pixel_at then has no branches, and the loads of all four
// neighbours are in flight together.
template <int STEP_X, int STEP_Y>
__device__ __forceinline__ Picture as_jpeg(Picture picture) {
  picture.layout = LAYOUT_YCBCR_PLANES;
  picture.step_x[0] = picture.step_y[0] = 1;
  picture.step_x[1] = picture.step_x[2] = STEP_X;
  picture.step_y[1] = picture.step_y[2] = STEP_Y;
  return picture;
}

__device__ __forceinline__ void sample(const Picture& picture, bool transpose, Taps xs, Taps ys,
                                       float (&levels)[3]) {
  const uchar3 near = pixel_at(picture, xs.low, ys.low), far = pixel_at(picture, xs.high, ys.high);
  const uchar3 beside = pixel_at(picture, xs.high, ys.low);
  const uchar3 below = pixel_at(picture, xs.low, ys.high);
  const uchar3 right = transpose ? below : beside, under = transpose ? beside : below;
  const float u = transpose ? ys.share : xs.share, v = transpose ? xs.share : ys.share;
  levels[0] = blend(blend(near.x, right.x, u), blend(under.x, far.x, u), v);
  levels[1] = blend(blend(near.y, right.y, u), blend(under.y, far.y, u), v);
  levels[2] = blend(blend(near.z, right.z, u), blend(under.z, far.z, u), v);
}

template <class Record>
struct OneAView {
  Record of[LAUNCH_VIEWS];
};

// A block owns a tile of 32 × TILE_ROWS pixels of one view's input, and a thread every WARPS-th
// pixel of a column. Columns and rows are those of the stored picture, so that a warp always reads
// along its rows and a thread's horizontal arithmetic is done once.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    sample_inputs(const __grid_constant__ OneAView<Picture> pictures,
                  const __grid_constant__ OneAView<View> views, char* inputs, Sampling sampling,
                  Output output) {
  __shared__ Taps taps[32 + TILE_ROWS];
  const View view = views.of[blockIdx.z];
  const bool transpose = view.transpose;
  const int columns = transpose ? sampling.height : sampling.width;
  const int rows = transpose ? sampling.width : sampling.height;
  const int left = blockIdx.x * 32, top = blockIdx.y * TILE_ROWS;
  if (left >= columns || top >= rows) return;

  const int thread = threadIdx.y * 32 + threadIdx.x;
  if (thread < 32 + TILE_ROWS) {
    const bool stored_x = thread < 32, upright_x = stored_x != transpose;
    const int at = stored_x ? left + thread : top + thread - 32;
    taps[thread] = taps_of(at - (upright_x ? view.target_x : view.target_y),
                           upright_x ? view.target_width : view.target_height,
                           stored_x ? view.x : view.y, stored_x ? view.width : view.height,
                           upright_x ? view.flip_x : view.flip_y, sampling);
  }
  const Picture picture = pictures.of[blockIdx.z];
  __syncthreads();

  const int column = left + threadIdx.x;
  if (column >= columns) return;
  const Taps xs = taps[threadIdx.x];
  char* input = inputs + blockIdx.z * sampling.input_stride;
  const auto write_column = [&](const Picture& known) {
#pragma unroll 1
    for (int row = top + threadIdx.y; row < min(top + TILE_ROWS, rows); row += WARPS) {
      const Taps ys = taps[32 + row - top];
      float levels[3];
      sample(known, transpose, xs, ys, levels);
      if (!xs.inside || !ys.inside) levels[0] = levels[1] = levels[2] = 0;
      const int x = transpose ? row : column, y = transpose ? column : row;
      store_pixel(output, input + y * sampling.row_stride, x, levels);
    }
  };
  const int step_x = picture.step_x[1], step_y = picture.step_y[1];
  const bool usual = picture.layout == LAYOUT_YCBCR_PLANES && picture.width > 4 &&
                     picture.step_x[0] == 1 && picture.step_y[0] == 1 &&
                     picture.step_x[2] == step_x && picture.step_y[2] == step_y;
  if (usual && step_x == 2 && step_y == 2) write_column(as_jpeg<2, 2>(picture));
  else if (usual && step_x == 2 && step_y == 1) write_column(as_jpeg<2, 1>(picture));
  else if (usual && step_x == 1 && step_y == 1) write_column(as_jpeg<1, 1>(picture));
  else write_column(picture);
}
