// The parts of DetectRequest and DetectResponse that cost something for each image or box.
// The constants that name fields are their whole tags, each of one byte.
#include <string.h>

typedef unsigned char Byte;

// Writing goes on past the end, only counting, so that the caller learns the size that it needs.
typedef struct {
  Byte* data;
  long long capacity, size;
} Writer;

static void put(Writer* out, const void* bytes, long long size) {
  if (size && out->size + size <= out->capacity) memcpy(out->data + out->size, bytes, size);
  out->size += size;
}

static void put_span(Writer* out, Span span) { put(out, (const void*)span.address, span.size); }

// A tag, and a number or the length of what follows.
static void put_head(Writer* out, int tag, unsigned long long value) {
  Byte bytes[11] = {tag};
  int size = 1;
  for (; value >= 0x80; value >>= 7) bytes[size++] = value | 0x80;
  bytes[size++] = value;
  put(out, bytes, size);
}

// Floats as the fields numbered from `first`.
static void put_floats(Writer* out, int first, const Byte* floats, int count) {
  for (int i = 0; i < count; i++) {
    put(out, &(Byte){(first + i) << 3 | 5}, 1);
    put(out, floats + 4 * i, 4);
  }
}

// Moves `at` past a field that has a tag of one byte and ends by `end`. Gives its tag, or -1.
static int next_field(const Byte** at, const Byte* end, const Byte** body) {
  const int tag = *(*at)++, type = tag & 7;
  if (tag >= 0x80 || (type != 0 && type != 2)) return -1;
  unsigned long long value = 0;
  for (int shift = 0;; shift += 7) {
    if (*at == end || shift > 28) return -1;
    value |= (**at & 0x7FULL) << shift;
    if (*(*at)++ < 0x80) break;
  }
  *body = *at;
  if (type == 2 && value > (unsigned long long)(end - *at)) return -1;
  if (type == 2) *at += value;
  return tag;
}

// Copies a request to `rest`, but for its files, whose places it notes. Gives the bytes copied, or
// -1 unless every image is one file, with any id and options, and all fits.
long long split_request(const Byte* data, long long size, Split* split, Byte* rest) {
  Writer out = {rest, REST_BYTES};
  split->count = split->with_options = 0;
  for (const Byte *at = data, *end = data + size, *body; at < end;) {
    const Byte* field = at;
    const int tag = next_field(&at, end, &body);
    if (tag < 0) return -1;
    if (tag != REQUEST_IMAGES) {
      put(&out, field, at - field);
      continue;
    }
    const Byte *file_field = 0, *file = 0, *file_end = 0;
    for (const Byte *inner = body, *value; inner < at;) {
      const Byte* start = inner;
      const int inner_tag = next_field(&inner, at, &value);
      if (inner_tag == IMAGE_ENCODED && !file) file_field = start, file = value, file_end = inner;
      else if (inner_tag == IMAGE_OPTIONS) split->with_options = 1;
      else if (inner_tag != IMAGE_ID) return -1;
    }
    if (!file || split->count == MOST_FILES) return -1;
    split->edges[split->count][0] = file - data;
    split->edges[split->count++][1] = file_end - data;
    put_head(&out, REQUEST_IMAGES, (file_field - body) + (at - file_end));
    put(&out, body, file_field - body);
    put(&out, file_end, at - file_end);
  }
  return out.size <= out.capacity ? out.size : -1;
}

// A row is a box, a score, the score's column, two more bytes, and the keypoints.
static void put_detections(Writer* out, const Answer* answer, Span rows, const Span* classes,
                           int keypoints) {
  enum { SCORE = 16, COLUMN = 20, KEYPOINTS = 24, FLOAT_BYTES = 5 };
  const int row_bytes = KEYPOINTS + 8 * keypoints;
  for (long long i = 0; i < rows.size / row_bytes; i++) {
    const Byte* row = (const Byte*)rows.address + i * row_bytes;
    const Span named = classes[row[COLUMN] | row[COLUMN + 1] << 8];
    const Span extra = answer->extras ? ((const Span*)answer->extras)[i] : (Span){0, 0};
    const int numbers = 2 + 5 * FLOAT_BYTES + keypoints * (2 + 2 * FLOAT_BYTES);
    put_head(out, LIST_DETECTIONS, named.size + numbers + extra.size);
    put_span(out, named);
    put_floats(out, DETECTION_SCORE >> 3, row + SCORE, 1);
    put_head(out, DETECTION_BOX, 4 * FLOAT_BYTES);
    put_floats(out, 1, row, 4);
    for (int point = 0; point < keypoints; point++) {
      put_head(out, DETECTION_KEYPOINTS, 2 * FLOAT_BYTES);
      put_floats(out, 1, row + KEYPOINTS + 8 * point, 2);
    }
    put_span(out, extra);
  }
}

static void put_result_head(Writer* out, const Answer* answer, Span id, long long body_size) {
  put_head(out, RESULT_ID, id.size);
  put_span(out, id);
  put_head(out, RESULT_WIDTH, answer->width);
  put_head(out, RESULT_HEIGHT, answer->height);
  if (answer->partial) put_head(out, RESULT_PARTIAL, 1);
  put_head(out, answer->failed ? RESULT_ERROR : RESULT_DETECTIONS, body_size);
}

// `parts` has each image's id, then its rows or its serialised Error. `classes` has each score
// column's label and id, serialised. Gives the size, which may exceed `capacity`.
long long write_results(const Answer* answers, const Span* parts, long long count,
                        const Span* classes, long long keypoints, Byte* data, long long capacity) {
  Writer out = {data, capacity};
  for (const Answer* answer = answers; answer < answers + count; answer++, parts += 2) {
    Writer body = {.size = answer->failed ? parts[1].size : 0}, head = {0};
    if (!answer->failed) put_detections(&body, answer, parts[1], classes, keypoints);
    put_result_head(&head, answer, parts[0], body.size);
    put_head(&out, RESPONSE_RESULTS, head.size + body.size);
    put_result_head(&out, answer, parts[0], body.size);
    if (answer->failed) put_span(&out, parts[1]);
    else put_detections(&out, answer, parts[1], classes, keypoints);
  }
  return out.size;
}
