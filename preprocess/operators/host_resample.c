// Resampling whose windows hold one or two pixels: it reads only the pixels that it needs.
// The benchmark row "CPU back end through gRPC" depends on this file: NumPy takes eight times as long,
// which is a third of the network's own time.

#define INLINE static inline __attribute__((always_inline))

INLINE float load(const char* at, int floats) {
  return floats ? *(const float*)at : *(const unsigned char*)at;
}

INLINE float down(const char* at, int floats, Axis rows, float upper, float lower) {
  const float top = load(at, floats) * upper;
  return rows.taps == 2 ? top + load(at + rows.stride, floats) * lower : top;
}

INLINE void blend_plane(const char* pixels, int floats, Axis rows, Axis columns, float* out) {
  for (long long y = 0; y < rows.count; y++) {
    const float* weights = (const float*)rows.weights + y * rows.taps;
    const float upper = weights[0], lower = weights[rows.taps - 1];
    const char* line = pixels + ((const long long*)rows.first)[y] * rows.stride;
    weights = (const float*)columns.weights;
    for (long long x = 0; x < columns.count; x++, weights += columns.taps) {
      const char* at = line + ((const long long*)columns.first)[x] * columns.stride;
      float sum = down(at, floats, rows, upper, lower) * weights[0];
      if (columns.taps == 2)
        sum += down(at + columns.stride, floats, rows, upper, lower) * weights[1];
      *out++ = sum;
    }
  }
}

// From one channel, of bytes or floats, to a dense plane. The usual case gets a loop of its own.
long long blend(const char* pixels, long long floats, const Axis* rows, const Axis* columns,
                float* out) {
  const int usual = !floats && rows->taps == 2 && columns->taps == 2;
  if (usual) blend_plane(pixels, 0, *rows, *columns, out);
  else blend_plane(pixels, floats, *rows, *columns, out);
  return 0;
}
