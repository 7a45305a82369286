// Copies many spans of bytes into one stretch of memory that the GPU reads next, on several threads
// and without the GIL. The benchmark rows "Detector, standard", "Detector, one frame a call" and
// "decode" depend on this file: one core copies a third as fast as the GPU takes images.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { CHUNK = 128 << 10 };  // bytes of the target that a thread takes at a time

// Nobody waits for a helper that came too late to take a chunk, so the last user frees this.
// Helpers last for one copy, and so a fork finds none.
typedef struct {
  const Span* spans;
  const long long* offsets;  // where each span goes, in rising order; and then the end
  long long count, chunks;
  char* target;
  atomic_llong next_chunk, helpers_wanted, users;
  atomic_char done[];  // for each chunk
} Copy;

// A copy that bypasses the caches.
static void stream(char* to, const char* from, size_t size) {
#ifdef __SSE2__
  const size_t head = size < 64 ? size : -(size_t)to % 64;
  memcpy(to, from, head);
  for (to += head, from += head, size -= head; size >= 64; to += 64, from += 64, size -= 64) {
    _mm_prefetch(from + 2048, _MM_HINT_T1);
    for (int part = 0; part < 4; part++)
      _mm_stream_si128((__m128i*)to + part, _mm_loadu_si128((const __m128i*)from + part));
  }
#endif
  memcpy(to, from, size);
}

static void copy_chunk(Copy* copy, long long chunk) {
  const long long *offsets = copy->offsets, first = chunk * CHUNK, end = first + CHUNK;
  long long index = 0;
  for (long long step = copy->count; step; step /= 2)
    while (index + step < copy->count && offsets[index + step] <= first) index += step;
  for (; index < copy->count && offsets[index] < end; index++) {
    const Span span = copy->spans[index];
    const long long from = first > offsets[index] ? first - offsets[index] : 0;
    const long long to = span.size < end - offsets[index] ? span.size : end - offsets[index];
    if (from < to) stream(copy->target + offsets[index] + from, (char*)span.address + from, to - from);
  }
#ifdef __SSE2__
  _mm_sfence();
#endif
  copy->done[chunk] = 1;
}

static void copy_before(Copy* copy, long long end) {
  for (long long chunk; copy->next_chunk < end && (chunk = copy->next_chunk++) < copy->chunks;)
    copy_chunk(copy, chunk);
}

static void leave(Copy* copy) {
  if (!--copy->users) free(copy);
}

static void* help(void* copy);

// If there is no thread to be had, the others do its share.
static void start_helper(Copy* copy) {
  if (copy->helpers_wanted-- <= 0 || copy->next_chunk >= copy->chunks) return;
  pthread_t thread;
  copy->users++;
  if (pthread_create(&thread, NULL, help, copy)) copy->users--;
  else pthread_detach(thread);
}

// Each starts two more, so that no thread spends long on starting others.
static void* help(void* copy) {
  start_helper(copy), start_helper(copy);
  copy_before(copy, ((Copy*)copy)->chunks);
  leave(copy);
  return NULL;
}

// Gives null if there is no memory.
Copy* start_copy(const Span* spans, const long long* offsets, long long count, char* target,
                 long long helpers) {
  const long long chunks = (offsets[count] + CHUNK - 1) / CHUNK;
  Copy* copy = calloc(1, sizeof(Copy) + chunks);
  if (!copy) return NULL;
  *copy = (Copy){spans, offsets, count, chunks, target, .helpers_wanted = helpers, .users = 1};
  start_helper(copy), start_helper(copy);
  return copy;
}

// Takes part until the first `bytes` of the target are there.
long long copy_through(Copy* copy, long long bytes) {
  const long long end = (bytes + CHUNK - 1) / CHUNK;
  copy_before(copy, end);
  for (long long chunk = 0; chunk < end; chunk++)
    while (!copy->done[chunk]) sched_yield();
  return 0;
}

long long finish_copy(Copy* copy) {
  copy_through(copy, copy->offsets[copy->count]);
  leave(copy);
  return 0;
}

// The whole copy in one call. Gives 0 if there is no memory.
long long copy_spans(const Span* spans, const long long* offsets, long long count, char* target,
                     long long helpers) {
  Copy* copy = start_copy(spans, offsets, count, target, helpers);
  return copy && !finish_copy(copy);
}
