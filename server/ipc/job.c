// Copies a job's payloads into its slot in one call, which releases the GIL. Slice assignment
// holds the GIL while it copies; the benchmark row "Detector, standard" depends on this file.
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

// A copy that bypasses the caches, since the GPU is the next to read it.
static void stream(char* to, const char* from, size_t size) {
#ifdef __SSE2__
  for (; size >= 64 && (size_t)to % 16 == 0; to += 64, from += 64, size -= 64) {
    _mm_prefetch(from + 2048, _MM_HINT_T1);
    for (int part = 0; part < 4; part++)
      _mm_stream_si128((__m128i*)to + part, _mm_loadu_si128((const __m128i*)from + part));
  }
  _mm_sfence();
#endif
  memcpy(to, from, size);
}

long long copy_spans(const Span* spans, const long long* offsets, long long count, char* target) {
  for (long long i = 0; i < count; i++)
    if (spans[i].size) stream(target + offsets[i], (const char*)spans[i].address, spans[i].size);
  return 0;
}
