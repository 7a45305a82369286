// Decoded pictures to the network's input by bilinear or nearest-neighbour sampling, straight from
// the decoder's planes. Weights are whole numbers and their sums exact, so every orientation and
// every layout of the same pixels gives the same bits.
#include "../picture.cuh"
#include "../operators/nearest.cuh"
#include "../operators/output.cuh"

// What a target row or column reads along one stored axis.
struct __align__(16) Taps {
  unsigned first;            // of two neighbouring pixels; the second is absent from an axis of one
  unsigned weights[2];       // in 1/(2·count) of a pixel; both 0 outside the target rectangle
  unsigned first_sample;     // of three in a plane that is halved along the axis
  unsigned quarters[2][4];   // each pixel's share of those samples, as `upsampled` has it
};

// The view covers `extent` of the axis's `stored` pixels from `origin`, and gives `count` targets.
__device__ __forceinline__ Taps taps_of(int target, int count, int origin, int extent, int stored,
                                        bool flip, Sampling sampling) {
  Taps taps{};
  if (target < 0 || target >= count) return taps;
  // A float has too few digits for a very wide picture.
  const long long position =
      max((2LL * target + sampling.half_pixel) * extent - sampling.half_pixel * count, 0LL);
  const int pixel = 2 * count;
  const int low = sampling.nearest ? nearest_pixel(target, count, extent, sampling.half_pixel)
                                   : (unsigned long long)position / (unsigned)pixel;
  const int beyond = sampling.nearest || low == extent - 1 ? 0 : position - (long long)low * pixel;
  const int at = origin + (flip ? extent - 1 - low : low);
  const int first = max(min(at - (flip && beyond), stored - 2), 0);
  const int first_sample = max(min((first - 1) >> 1, (stored - 1) / 2 - 2), 0);
  taps.first = first, taps.first_sample = first_sample;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    taps.weights[i] = first + i == at ? pixel - beyond : beyond;
    const int own = (first + i) / 2 - first_sample;
    const int beside = nearer_neighbour(first + i, stored) - first_sample;
#pragma unroll
    for (int k = 0; k < 3; ++k) taps.quarters[i][k] = 3 * (own == k) + (beside == k);
  }
  return taps;
}

// The 2×2 pixels of any picture.
struct AnyReader {
  const Picture& picture;
  const Taps& xs;

  __device__ __forceinline__ void read(const Taps& ys, int3 (&pixels)[2][2]) const {
    const bool interleaved = picture.layout == LAYOUT_RGB || picture.layout == LAYOUT_BGR ||
                             picture.layout == LAYOUT_RGBX;
    const int* places = interleaved ? (const int*)picture.plane[2] : nullptr;  // see sampled_rows.py
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int x = min((int)xs.first + i % 2, picture.width - 1);
      const int y = min((int)ys.first + i / 2, picture.height - 1);
      const uchar3 pixel = pixel_at(picture, x, places ? places[y] : y);
      pixels[i / 2][i % 2] = make_int3(pixel.x, pixel.y, pixel.z);
    }
  }
};

// The same of a YCbCr JPEG of over 4×4 pixels. The four share their chroma samples, and Cb and Cr
// are upsampled together, in the halves of a word.
template <int STEP_X, int STEP_Y>
struct JpegReader {
  const Picture& picture;
  const Taps& xs;

  __device__ __forceinline__ const unsigned char* at(int plane, unsigned x, unsigned y) const {
    return (const unsigned char*)picture.plane[plane] + x +
           (unsigned long long)y * (unsigned)picture.pitch[plane];
  }

  // Of the two pixels in row y of the chroma planes; in quarters where the planes are halved.
  __device__ __forceinline__ void chroma_across(unsigned y, unsigned (&pair)[2]) const {
    const unsigned x = STEP_X == 2 ? xs.first_sample : xs.first;
    const unsigned char *cb = at(1, x, y), *cr = at(2, x, y);
    unsigned both[3] = {};
#pragma unroll
    for (int k = 0; k <= STEP_X; ++k) both[k] = __ldg(cb + k) + (__ldg(cr + k) << 16);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pair[i] = STEP_X == 2 ? mixed(xs.quarters[i], both[0], both[1], both[2]) : both[i];
    }
  }

  static __device__ __forceinline__ unsigned mixed(const unsigned (&shares)[4], unsigned a,
                                                   unsigned b, unsigned c) {
    return shares[0] * a + shares[1] * b + shares[2] * c;
  }

  __device__ __forceinline__ void read(const Taps& ys, int3 (&pixels)[2][2]) const {
    constexpr int SHIFT = 2 * (STEP_X + STEP_Y - 2);
    unsigned rows[3][2] = {};
#pragma unroll
    for (int k = 0; k <= STEP_Y; ++k) chroma_across((STEP_Y == 2 ? ys.first_sample : ys.first) + k, rows[k]);
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const unsigned char* luma = at(0, xs.first, ys.first + y);
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        const unsigned odd = (xs.first + x) & 1, bias = STEP_Y == 2 ? 8 - odd : STEP_X == 2 ? 1 + odd : 0;
        const unsigned sum =
            STEP_Y == 2 ? mixed(ys.quarters[y], rows[0][x], rows[1][x], rows[2][x]) : rows[y][x];
        const unsigned chroma = (sum + bias * 0x10001) >> SHIFT;
        const int3 levels = ycbcr_to_levels(__ldg(luma + x), chroma & 255, chroma >> 16);
        pixels[y][x] = make_int3(__vimin_s32_relu(levels.x, 255), __vimin_s32_relu(levels.y, 255),
                                 __vimin_s32_relu(levels.z, 255));
      }
    }
  }
};

template <class Record>
struct OneAView {
  Record of[LAUNCH_VIEWS];
};

// A block owns 32 columns of a band of one view's input, and a thread every WARPS-th pixel of a
// column. Columns and rows are those of the stored picture, so that a warp always reads along its
// rows and a thread's horizontal arithmetic is done once.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 8)
    sample_inputs(const __grid_constant__ OneAView<Picture> pictures,
                  const __grid_constant__ OneAView<View> views,
                  const __grid_constant__ OneAView<int> slots, char* inputs, Sampling sampling,
                  Output output) {
  static_assert(32 + BAND_ROWS <= 32 * WARPS, "a thread for the taps of each column and row");
  __shared__ Taps taps[32 + BAND_ROWS];
  const View& view = views.of[blockIdx.z];
  const Picture picture = pictures.of[blockIdx.z];
  const bool transpose = view.transpose;
  const int columns = transpose ? sampling.height : sampling.width;
  const int rows = transpose ? sampling.width : sampling.height;
  const int left = blockIdx.x * 32, top = blockIdx.y * BAND_ROWS, bottom = min(top + BAND_ROWS, rows);
  if (left >= columns || top >= rows) return;

  const int thread = threadIdx.y * 32 + threadIdx.x;
  if (thread < 32 + BAND_ROWS) {
    const bool stored_x = thread < 32, upright_x = stored_x != transpose;
    const int at = stored_x ? left + thread : top + thread - 32;
    taps[thread] = taps_of(at - (upright_x ? view.target_x : view.target_y),
                           upright_x ? view.target_width : view.target_height,
                           stored_x ? view.x : view.y, stored_x ? view.width : view.height,
                           stored_x ? picture.width : picture.height,
                           upright_x ? view.flip_x : view.flip_y, sampling);
  }
  __syncthreads();

  const int column = left + threadIdx.x;
  if (column >= columns) return;
  const Taps xs = taps[threadIdx.x];
  const float unit = 0.25f / (view.target_width * view.target_height);
  const long long row_step = transpose ? output.pixel_stride : sampling.row_stride;
  const long long column_step = transpose ? sampling.row_stride : output.pixel_stride;
  char* input = inputs + slots.of[blockIdx.z] * sampling.input_stride + column * column_step;
  const auto write_column = [&](auto reader) {
#pragma unroll 1
    for (int row = top + threadIdx.y; row < bottom; row += WARPS) {
      const Taps ys = taps[32 + row - top];
      int3 pixels[2][2];
      reader.read(ys, pixels);
      unsigned red = 0, green = 0, blue = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned weight = ys.weights[i / 2] * xs.weights[i % 2];
        const int3 pixel = pixels[i / 2][i % 2];
        red += weight * pixel.x, green += weight * pixel.y, blue += weight * pixel.z;
      }
      const bool inside = (xs.weights[0] | xs.weights[1]) && (ys.weights[0] | ys.weights[1]);
      const float levels[3] = {inside ? red * unit : output.fill[0],
                               inside ? green * unit : output.fill[1],
                               inside ? blue * unit : output.fill[2]};
      store_pixel(output, input + row * row_step, 0, levels);
    }
  };
  const int step_x = picture.step_x[1], step_y = picture.step_y[1];
  const bool usual = picture.layout == LAYOUT_YCBCR_PLANES && min(picture.width, picture.height) > 4 &&
                     picture.step_x[0] == 1 && picture.step_y[0] == 1 &&
                     picture.step_x[2] == step_x && picture.step_y[2] == step_y;
  if (usual && step_x == 2 && step_y == 2) write_column(JpegReader<2, 2>{picture, xs});
  else if (usual && step_x == 2 && step_y == 1) write_column(JpegReader<2, 1>{picture, xs});
  else if (usual && step_x == 1 && step_y == 1) write_column(JpegReader<1, 1>{picture, xs});
  else write_column(AnyReader{picture, xs});
}
