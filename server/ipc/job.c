// The copies into and out of a job's slot.
#include <string.h>

long long copy_payloads(const Item* items, long long count, char* payloads) {
  for (const Item* item = items; item < items + count; item++)
    if (item->size) memcpy(payloads + item->offset, (const void*)item->source, item->size);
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
