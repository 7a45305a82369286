#include "../pack.cuh"
#include "../picture.cuh"

// Eight pixels of a row as interleaved levels, not yet clamped.
using Run = int[24];

__device__ __forceinline__ int byte_of(uint2 bytes, int index) {
  return (index < 4 ? bytes.x : bytes.y) >> index % 4 * 8 & 255;
}

// `upsampled` at eight pixels from x, loading each sample once.
template <int STEP_X, int STEP_Y>
__device__ __forceinline__ void upsample_run(const Picture& picture, int plane, int x, int y,
                                             int (&levels)[8]) {
  const unsigned char* row = row_of(picture, plane, y / STEP_Y);
  if constexpr (STEP_X == 1) {
    const uint2 samples = *(const uint2*)(row + x);
#pragma unroll
    for (int i = 0; i < 8; ++i) levels[i] = byte_of(samples, i);
  } else {
    // The four samples that cover the pixels, and one on either side.
    const int first = x / 2, last = (picture.width - 1) / 2;
    int columns[6] = {};
    const auto add = [&](const unsigned char* from, int weight) {
      const uint2 samples = {*(const unsigned*)(from + first)};
      columns[0] += weight * from[max(first - 1, 0)];
      columns[5] += weight * from[min(first + 4, last)];
#pragma unroll
      for (int i = 0; i < 4; ++i) columns[i + 1] += weight * byte_of(samples, i);
    };
    add(row, STEP_Y == 2 ? 3 : 1);
    if (STEP_Y == 2) add(row_of(picture, plane, nearer_neighbour(y, picture.height)), 1);
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      if (first + i > last) columns[i + 1] = columns[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int along = 3 * columns[i / 2 + 1] + columns[i / 2 + i % 2 * 2];
      levels[i] = STEP_Y == 2 ? (along + 8 - i % 2) >> 4 : (along + 1 + i % 2) >> 2;
    }
  }
}

template <int STEP_X, int STEP_Y>
__device__ __forceinline__ void read_jpeg(const Picture& picture, int x, int y, Run& run) {
  int luma[8], cb[8], cr[8];
  upsample_run<1, 1>(picture, 0, x, y, luma);
  upsample_run<STEP_X, STEP_Y>(picture, 1, x, y, cb);
  upsample_run<STEP_X, STEP_Y>(picture, 2, x, y, cr);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int3 levels = ycbcr_to_levels(luma[i], cb[i], cr[i]);
    run[3 * i] = levels.x, run[3 * i + 1] = levels.y, run[3 * i + 2] = levels.z;
  }
}

__device__ __forceinline__ void read_any(const Picture& picture, int x, int y, Run& run) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uchar3 pixel = pixel_at(picture, min(x + i, picture.width - 1), y);
    run[3 * i] = pixel.x, run[3 * i + 1] = pixel.y, run[3 * i + 2] = pixel.z;
  }
}

// Rows are not padded, so a run may start at any address and end early.
__device__ __forceinline__ void write_run(const Run& run, unsigned char* target, int bytes) {
  unsigned words[6];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = pack_bytes(run + 4 * i);
  const int skew = (size_t)target % 8;
  if (bytes >= 24 && !skew) {
#pragma unroll
    for (int i = 0; i < 3; ++i) ((uint2*)target)[i] = make_uint2(words[2 * i], words[2 * i + 1]);
  } else if (bytes >= 24) {
    const int head = 4 - skew % 4;  // bytes before five whole words; the tail has the rest of four
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      ((unsigned*)(target + head))[i] = __funnelshift_rc(words[i], words[i + 1], 8 * head);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      target[i < head ? i : 20 + i] = (i < head ? words[0] : words[5]) >> 8 * i;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 21; ++i) {
      if (i < bytes) target[i] = words[i / 4] >> i % 4 * 8;
    }
  }
}

// A row of blocks owns one picture and strides over it. A thread takes eight pixels at a time.
extern "C" __global__ void __launch_bounds__(THREADS)
    write_rgb(const Picture* __restrict__ sources, unsigned char* const* __restrict__ targets) {
  const Picture source = sources[blockIdx.y];
  unsigned char* target = targets[blockIdx.y];
  const unsigned across = (source.width + 7) / 8, runs = across * source.height;
  const auto write_all = [&](auto read) {
    for (unsigned at = blockIdx.x * THREADS + threadIdx.x; at < runs; at += gridDim.x * THREADS) {
      const int y = at / across, x = at % across * 8;
      Run run;
      read(x, y, run);
      write_run(run, target + 3 * ((long long)y * source.width + x), 3 * (source.width - x));
    }
  };

  unsigned long long alignment = 0;
#pragma unroll
  for (int plane = 0; plane < 3; ++plane) alignment |= source.plane[plane] | source.pitch[plane];
  const int step_x = source.step_x[1], step_y = source.step_y[1];
  const bool usual = source.layout == LAYOUT_YCBCR_PLANES && source.width > 4 &&
                     alignment % 8 == 0 && source.step_x[0] == 1 && source.step_y[0] == 1 &&
                     source.step_x[2] == step_x && source.step_y[2] == step_y;
  if (usual && step_x == 2 && step_y == 2) {
    write_all([&](int x, int y, Run& run) { read_jpeg<2, 2>(source, x, y, run); });
  } else if (usual && step_x == 2 && step_y == 1) {
    write_all([&](int x, int y, Run& run) { read_jpeg<2, 1>(source, x, y, run); });
  } else if (usual && step_x == 1 && step_y == 1) {
    write_all([&](int x, int y, Run& run) { read_jpeg<1, 1>(source, x, y, run); });
  } else {
    write_all([&](int x, int y, Run& run) { read_any(source, x, y, run); });
  }
}
