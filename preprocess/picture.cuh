// Reads one RGB pixel of a Picture, whatever its layout. The JPEG layouts give libjpeg-turbo's
// pixels and NV12 gives OpenCV's, both exactly. A Program that includes this needs PICTURE among
// its structs and LAYOUT_CONSTANTS among its constants.

__device__ __forceinline__ unsigned char clamp_to_byte(int level) {
  return (unsigned char)min(max(level, 0), 255);
}

__device__ __forceinline__ const unsigned char* row_of(const Picture& picture, int plane, int y) {
  return (const unsigned char*)picture.plane[plane] + (long long)y * picture.pitch[plane];
}

// Of the two samples beside the one that covers `pixel`, the nearer. The image's edge repeats; the
// padding of its last blocks is never read.
__device__ __forceinline__ int nearer_neighbour(int pixel, int extent) {
  return min(max((pixel >> 1) + 2 * (pixel & 1) - 1, 0), (extent - 1) >> 1);
}

// One component at image pixel (x, y). libjpeg weights the two nearest samples 3:1 along halved
// axes, with a bias that alternates; any other ratio, and rows of one or two samples, it repeats.
__device__ __forceinline__ int upsampled(const Picture& picture, int plane, int x, int y) {
  const int step_x = picture.step_x[plane], step_y = picture.step_y[plane];
  if (step_x == 1 && step_y == 1) return row_of(picture, plane, y)[x];
  if (step_x == 2 && step_y <= 2 && picture.width > 4) {
    const int own = x >> 1, beside = nearer_neighbour(x, picture.width);
    const unsigned char* row = row_of(picture, plane, y >> (step_y - 1));
    const int along = 3 * row[own] + row[beside];
    if (step_y == 1) return (along + 1 + (x & 1)) >> 2;
    const unsigned char* other = row_of(picture, plane, nearer_neighbour(y, picture.height));
    return (3 * along + 3 * other[own] + other[beside] + 8 - (x & 1)) >> 4;
  }
  if (step_x == 1 && step_y == 2) {
    const int beside = row_of(picture, plane, nearer_neighbour(y, picture.height))[x];
    return (3 * row_of(picture, plane, y >> 1)[x] + beside + 1 + (y & 1)) >> 2;
  }
  return row_of(picture, plane, y / step_y)[x / step_x];
}

// JFIF's full-range YCbCr, in 16-bit fixed point, before clamping.
__device__ __forceinline__ int3 ycbcr_to_levels(int luma, int cb, int cr) {
  cb -= 128;
  cr -= 128;
  return make_int3(luma + ((91881 * cr + 32768) >> 16),
                   luma + ((32768 - 22554 * cb - 46802 * cr) >> 16),
                   luma + ((116130 * cb + 32768) >> 16));
}

// BT.601's limited range, in 20-bit fixed point.
__device__ __forceinline__ uchar3 video_to_rgb(int luma, int u, int v) {
  const int base = max(luma - 16, 0) * 1220542 + (1 << 19);
  u -= 128;
  v -= 128;
  return make_uchar3(clamp_to_byte((base + 1673527 * v) >> 20),
                     clamp_to_byte((base - 852492 * v - 409993 * u) >> 20),
                     clamp_to_byte((base + 2116026 * u) >> 20));
}

// (x, y) must lie inside the picture.
__device__ __forceinline__ uchar3 pixel_at(const Picture& picture, int x, int y) {
  if (picture.layout == LAYOUT_YCBCR_PLANES || picture.layout == LAYOUT_RGB_PLANES) {
    const int first = upsampled(picture, 0, x, y);
    const int second = upsampled(picture, 1, x, y);
    const int third = upsampled(picture, 2, x, y);
    if (picture.layout == LAYOUT_RGB_PLANES) return make_uchar3(first, second, third);
    const int3 levels = ycbcr_to_levels(first, second, third);
    return make_uchar3(clamp_to_byte(levels.x), clamp_to_byte(levels.y), clamp_to_byte(levels.z));
  }
  const unsigned char* row = row_of(picture, 0, y);
  if (picture.layout == LAYOUT_GREY) return make_uchar3(row[x], row[x], row[x]);
  if (picture.layout == LAYOUT_NV12) {
    const unsigned char* chroma = row_of(picture, 1, y >> 1) + (x & ~1);
    return video_to_rgb(row[x], chroma[0], chroma[1]);
  }
  const unsigned char* pixel = row + (picture.layout == LAYOUT_RGBX ? 4 : 3) * x;
  if (picture.layout == LAYOUT_BGR) return make_uchar3(pixel[2], pixel[1], pixel[0]);
  return make_uchar3(pixel[0], pixel[1], pixel[2]);
}
