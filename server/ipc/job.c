// Lays a job out in its slot, and packs its answers there.
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { ITEMS, RECORDS, VIEWS, SECTIONS = VIEWS + 3 };
enum { READ_AHEAD = 16 };  // the decoder may read this far past a file's end

static long long aligned(long long size) { return (size + 63) & -64; }

// Takes the first item, and those after it while they are of its work class and within the bounds.
long long measure_job(const Item* items, const Viewing* viewings, long long count,
                      long long most_views, long long most_cost, long long most_bytes,
                      long long row_bytes, Shape* out) {
  Shape shape = {.work_class = items->work_class, .edges = {HEADER_BYTES}};
  long long sections[SECTIONS] = {0}, payloads = 0;
  for (; shape.count < count; shape.count++) {
    const Item* item = items + shape.count;
    const Viewing* viewing = viewings + shape.count;
    const long long cost = shape.cost + item->size + item->scratch_bytes + viewing->scratch_bytes;
    const int full = shape.views + viewing->count > most_views || cost > most_cost ||
                     payloads + item->size > most_bytes;
    if (shape.count && (full || item->work_class != shape.work_class)) break;
    shape.cost = cost;
    shape.views += viewing->count;
    if (viewing->stride > shape.stride) shape.stride = viewing->stride;
    payloads += aligned(item->size + READ_AHEAD);
    sections[ITEMS] += sizeof(Item);
    sections[RECORDS] += item->record_bytes;
    for (int i = VIEWS; i < SECTIONS; i++) sections[i] += viewing->sizes[i - VIEWS];
  }
  for (int i = 0; i < SECTIONS; i++) shape.edges[i + 1] = shape.edges[i] + sections[i];
  shape.payloads_at = aligned(shape.edges[SECTIONS]);
  shape.answers_at = shape.payloads_at + payloads;
  shape.size = aligned(shape.answers_at + shape.count * (sizeof(int) + shape.stride * row_bytes));
  *out = shape;
  return 0;
}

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

static void append(char** to, const void* from, long long size) {
  if (size) memcpy(*to, from, size);
  *to += size;
}

// All of the job but the state that begins its header.
long long write_job(const Shape* shape, const Item* items, const Viewing* viewings, char* slot) {
  memcpy(slot + HEADER_BYTES - sizeof *shape, shape, sizeof *shape);
  char* ends[SECTIONS];
  for (int i = 0; i < SECTIONS; i++) ends[i] = slot + shape->edges[i];
  long long offset = 0;
  for (const Viewing* viewing = viewings; viewing < viewings + shape->count; viewing++) {
    Item item = *items++;
    item.views = viewing->count, item.tiled = viewing->tiled, item.offset = offset;
    append(ends + ITEMS, &item, sizeof item);
    append(ends + RECORDS, (const void*)item.record, item.record_bytes);
    const char* part = (const char*)viewing->address;
    for (int i = VIEWS; i < SECTIONS; part += viewing->sizes[i++ - VIEWS])
      append(ends + i, part, viewing->sizes[i - VIEWS]);
    if (item.size) stream(slot + shape->payloads_at + offset, (const char*)item.source, item.size);
    offset += aligned(item.size + READ_AHEAD);
  }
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
