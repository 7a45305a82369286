// The copies into and out of a job's slot.
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

// A copy to a multiple of 64 that bypasses the caches, since the GPU is the next to read it.
static void stream(char* to, const char* from, size_t size) {
#ifdef __SSE2__
  for (; size >= 64; to += 64, from += 64, size -= 64) {
    _mm_prefetch(from + 2048, _MM_HINT_T1);
    for (int part = 0; part < 4; part++)
      _mm_stream_si128((__m128i*)to + part, _mm_loadu_si128((const __m128i*)from + part));
  }
  _mm_sfence();
#endif
  memcpy(to, from, size);
}

long long copy_payloads(const Item* items, long long count, char* payloads) {
  for (const Item* item = items; item < items + count; item++)
    if (item->size) stream(payloads + item->offset, (const char*)item->source, item->size);
  return 0;
}

// Writes each item's bytes of rows, or FLAGGED, and after them all the rows with no gaps.
long long pack_answers(int* sizes, long long items, const int* counts, const char* rows,
                       long long pitch, long long row_bytes) {
  char* packed = (char*)(sizes + items);
  for (long long i = 0; i < items; i++) {
    sizes[i] = counts[i] == FLAGGED ? FLAGGED : counts[i] * row_bytes;
    if (sizes[i] <= 0) continue;
    memcpy(packed, rows + i * pitch, sizes[i]);
    packed += sizes[i];
  }
  return 0;
}
