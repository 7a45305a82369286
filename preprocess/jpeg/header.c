// Walks a JPEG's segments and decides whether the kernels take it. It notes only where the tables
// are; a kernel builds and checks them. It accepts nothing that libjpeg refuses or reads otherwise.
// Every benchmark row with JPEGs depends on this file, since the GPU leaves 12 µs for an image.
#include <string.h>

#include "exif.h"
#include "geometry.h"
#include "progressive/geometry.h"

enum {
  BASELINE = 0xC0, PROGRESSIVE = 0xC2, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS = 0xDA, DQT = 0xDB,
  DRI = 0xDD, APP0 = 0xE0, APP1 = 0xE1, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE,
};
enum { DC_TABLE, AC_TABLE, QUANTISER };
enum { MAX_FILE_BYTES = 255 << 20 };  // the kernels count bits in 31
enum { GO_ON = -1, UNDEFINED = -1 };

// What the segments so far have said.
typedef struct {
  const unsigned char* data;
  long long size;
  Frame frame;
  int tables[3][4];  // where each is, by kind and slot
  int restart_interval, orientation, jfif, adobe_transform;
  int progressive, scans;
  int missing;                  // the components that the scans have not finished, a bit each
  SequentialScan sequential[3];
  unsigned char shifts[3][64];  // of a progressive file: see `continues`
} Walk;

typedef union {
  Jpeg sequential;
  ProgressiveJpeg progressive;
} Record;

static int two_bytes(const unsigned char* at) { return at[0] << 8 | at[1]; }

static int is_known(const unsigned char* at) {
  const int code = at[1];
  return at[0] == 0xFF && ((code >= BASELINE && code <= PROGRESSIVE) || code == DHT ||
                           code == SOS || code == DQT || code == DRI || code == COM ||
                           (code & 0xF0) == APP0);
}

// Past junk, fill bytes, entropy-coded data and restart markers; the file's end if there is none.
static long long next_segment(const Walk* walk, long long at) {
  for (; at + 1 < walk->size; at++) {
    if (walk->data[at] != 0xFF) {
      const unsigned char* found = memchr(walk->data + at, 0xFF, walk->size - 1 - at);
      if (!found) break;
      at = found - walk->data;
    }
    const int code = walk->data[at + 1];
    if (code != 0 && code != 0xFF && (code & 0xF8) != RST0) return at;
  }
  return walk->size;
}

static int read_huffman_tables(Walk* walk, long long at, long long end) {
  while (at + 17 <= end) {
    const int slot = walk->data[at];
    int symbols = 0;
    for (int length = 1; length <= 16; length++) symbols += walk->data[at + length];
    if (slot & ~0x13 || symbols > 256) return KIND_HOST;
    walk->tables[slot >> 4][slot & 3] = at + 1;
    at += 17 + symbols;
  }
  return at == end ? GO_ON : KIND_HOST;
}

static int read_quantisers(Walk* walk, long long at, long long end) {
  while (at < end) {
    const int slot = walk->data[at];
    if (slot & 12) return KIND_HOST;
    walk->tables[QUANTISER][slot & 3] = at;
    at += slot > 15 ? 129 : 65;
  }
  return at == end ? GO_ON : KIND_HOST;
}

static void read_application(Walk* walk, int code, const unsigned char* body, int size) {
  if (code == APP0 && size >= 14 && !memcmp(body, "JFIF", 5)) walk->jfif = 1;
  if (code == APP1 && !walk->orientation && size >= 6 && !memcmp(body, "Exif\0", 6))
    walk->orientation = exif_orientation(body + 6, size - 6);
  if (code == APP14 && size >= 12 && !memcmp(body, "Adobe", 5)) walk->adobe_transform = body[11];
}

static int read_frame(Walk* walk, const unsigned char* body, int size, const Bounds* bounds) {
  Frame* frame = &walk->frame;
  if (frame->count || (size != 9 && size != 15)) return KIND_HOST;
  frame->height = two_bytes(body + 1), frame->width = two_bytes(body + 3);
  if (body[0] != 8 || size != 6 + 3 * body[5] || !frame->width || !frame->height) return KIND_HOST;
  if ((long long)frame->width * frame->height > bounds->pixels) return KIND_TOO_MANY_PIXELS;
  frame->count = body[5];
  for (int c = 0; c < frame->count; c++) {
    const unsigned char* entry = body + 6 + 3 * c;
    frame->components[c] = (Component){entry[0], entry[1] >> 4, entry[1] & 15, entry[2]};
  }
  walk->missing = (1 << frame->count) - 1;
  return GO_ON;
}

// The scan's components, a bit each; 0 if it is malformed or out of the frame's order.
static int scan_components(const Frame* frame, const unsigned char* body, int size) {
  if (size < 6 || size > 10 || size != 4 + 2 * body[0]) return 0;
  // Place tells components apart where a camera has given them all one id.
  int same = body[0] == frame->count, members = 0;
  for (int i = 0; same && i < body[0]; i++) same = body[1 + 2 * i] == frame->components[i].id;
  if (same) return (1 << frame->count) - 1;
  for (int i = 0; i < body[0]; i++) {
    int c = 0;
    while (c < frame->count && frame->components[c].id != body[1 + 2 * i]) c++;
    if (c == frame->count || members >> c) return 0;
    members |= 1 << c;
  }
  return members;
}

// Adds the scan to `jpeg`, and moves `end` past its data.
static int read_scan(Walk* walk, long long start, long long* end, Jpeg* jpeg) {
  const unsigned char* body = walk->data + start;
  const int members = scan_components(&walk->frame, body, *end - start);
  if (!members || members & ~walk->missing) return KIND_HOST;
  for (int c = 0, i = 0; c < 3; c++) {
    if (!(members >> c & 1)) continue;
    const int numbers = body[2 + 2 * i++];
    const int slots[] = {numbers >> 4, numbers & 15, walk->frame.components[c].quantiser};
    for (int kind = 0; kind < 3; kind++) {
      if (slots[kind] > 3 || walk->tables[kind][slots[kind]] == UNDEFINED) return KIND_HOST;
      jpeg->table_at[c][kind] = walk->tables[kind][slots[kind]];
    }
  }
  const int index = jpeg->scans++;
  walk->sequential[index] = (SequentialScan){members, walk->restart_interval};
  walk->missing ^= members;
  jpeg->scan_start[index] = *end;
  // A kernel finds where the last scan ends, so most files need no pass over their data.
  *end = walk->missing ? next_segment(walk, *end) : walk->size;
  jpeg->scan_end[index] = *end + 2 < walk->size ? *end + 2 : walk->size;
  jpeg->work[TILES][index] =
      (jpeg->scan_end[index] - (jpeg->scan_start[index] & ~15)) / TILE_BYTES + 1;
  return walk->missing ? GO_ON : KIND_SEQUENTIAL;
}

// The same for a progressive file. Only one whose scans finish every coefficient is taken.
static int read_progressive_scan(Walk* walk, long long start, long long* end,
                                 ProgressiveJpeg* jpeg) {
  const unsigned char *body = walk->data + start, *band = walk->data + *end - 3;
  const int members = scan_components(&walk->frame, body, *end - start);
  if (!members || jpeg->scan_count == MAX_SCANS) return KIND_HOST;
  Scan* scan = jpeg->scans + jpeg->scan_count++;
  scan->members = members, scan->interval_blocks = walk->restart_interval;
  scan->first = band[0], scan->last = band[1];
  scan->shift = band[2] & 15, scan->refines = band[2] > 15;
  for (int c = 0, i = 0; c < 3; c++) {
    if (!(members >> c & 1)) continue;
    if (walk->shifts[c][0] == NOT_STARTED) {  // libjpeg keeps to the quantiser of its first scan
      const int slot = walk->frame.components[c].quantiser;
      if (slot > 3 || walk->tables[QUANTISER][slot] == UNDEFINED) return KIND_HOST;
      jpeg->quantiser_at[c] = walk->tables[QUANTISER][slot];
    }
    if (!continues(walk->shifts[c], scan, band[2] >> 4)) return KIND_HOST;
    if (is_finished(walk->shifts[c])) walk->missing ^= 1 << c;
    if (!scan->first && scan->refines) continue;  // its bits are not coded
    const int numbers = body[2 + 2 * i++], slot = scan->first ? numbers & 15 : numbers >> 4;
    const int at = slot > 3 ? UNDEFINED : walk->tables[scan->first ? AC_TABLE : DC_TABLE][slot];
    if (at < 2) return KIND_HOST;  // the standard's example tables are for sequential files
    scan->table_at[c] = at;
  }
  scan->start = *end;
  scan->end = *end = next_segment(walk, *end);
  if (*end == walk->size || scan->end - scan->start > MAX_SCAN_BYTES) return KIND_HOST;
  return walk->missing ? GO_ON : walk->data[*end + 1] == EOI ? KIND_PROGRESSIVE : KIND_HOST;
}

static int walk_segments(Walk* walk, const Bounds* bounds, Record* record) {
  const unsigned char* data = walk->data;
  if (walk->size < 3 || walk->size > MAX_FILE_BYTES || memcmp(data, "\xFF\xD8\xFF", 3))
    return KIND_HOST;
  long long end = 2;
  for (long long segment = 0; segment < bounds->segments; segment++) {
    if (end + 4 <= walk->size && !is_known(data + end)) end = next_segment(walk, end);
    if (end + 4 > walk->size || !is_known(data + end)) return KIND_HOST;
    const int code = data[end + 1], size = two_bytes(data + end + 2) - 2;
    const long long start = end + 4;
    end = start + size;
    if (size < 0 || end > walk->size) return KIND_HOST;

    int verdict = GO_ON;
    if (code == DHT) {
      verdict = read_huffman_tables(walk, start, end);
    } else if (code == DQT) {
      verdict = read_quantisers(walk, start, end);
    } else if (code >= APP0) {
      if (!walk->scans) read_application(walk, code, data + start, size);
    } else if (code <= PROGRESSIVE) {
      walk->progressive = code == PROGRESSIVE;
      verdict = read_frame(walk, data + start, size, bounds);
    } else if (code == SOS) {
      if (walk->scans++ == bounds->scans) return KIND_HOST;
      verdict = walk->progressive ? read_progressive_scan(walk, start, &end, &record->progressive)
                                  : read_scan(walk, start, &end, &record->sequential);
    } else if (size == 2) {
      walk->restart_interval = two_bytes(data + start);
    } else {
      verdict = KIND_HOST;
    }
    if (verdict != GO_ON) return verdict;
  }
  return KIND_TOO_MANY_SEGMENTS;
}

static int stored_as_rgb(const Walk* walk) {
  const Component* c = walk->frame.components;
  if (walk->jfif) return 0;
  if (walk->adobe_transform != UNDEFINED) return walk->adobe_transform == 0;
  return c[0].id == 'R' && c[1].id == 'G' && c[2].id == 'B';
}

static void read_header(Span file, const Bounds* bounds, Header* header, Record* record) {
  // Slots 0 and 1 of either class hold the standard's example tables until a DHT replaces them.
  Walk walk = {
      .data = (const unsigned char*)file.address,
      .size = file.size,
      .tables = {{0, 1, UNDEFINED, UNDEFINED},
                 {0, 1, UNDEFINED, UNDEFINED},
                 {UNDEFINED, UNDEFINED, UNDEFINED, UNDEFINED}},
      .adobe_transform = UNDEFINED,
  };
  memset(walk.shifts, NOT_STARTED, sizeof walk.shifts);
  int kind = walk_segments(&walk, bounds, record);
  const int rgb = stored_as_rgb(&walk);
  long long scratch = 0;
  if (kind == KIND_SEQUENTIAL) {
    Jpeg* jpeg = &record->sequential;
    if (!lay_out(&walk.frame, walk.sequential, rgb, jpeg)) kind = KIND_HOST;
    const int shared = !memcmp(jpeg->table_at[1], jpeg->table_at[2], 2 * sizeof(int));
    jpeg->table_sets = walk.frame.count == 1 ? 1 : shared ? 2 : 3;
    scratch = scratch_bytes(jpeg);
  } else if (kind == KIND_PROGRESSIVE) {
    if (!lay_out_progressive(&walk.frame, rgb, &record->progressive)) kind = KIND_HOST;
    scratch = record->progressive.scratch_bytes + PROGRESSIVE_OVERHEAD;
  }
  const int orientation = walk.orientation ? walk.orientation : 1;
  *header = (Header){kind, walk.frame.width, walk.frame.height, orientation, scratch};
}

// `records` is zeroed, and has RECORD_BYTES for each file.
long long read_headers(const Span* files, long long count, const Bounds* bounds, Header* headers,
                       char* records) {
  for (long long i = 0; i < count; i++)
    read_header(files[i], bounds, headers + i, (Record*)(records + i * RECORD_BYTES));
  return 0;
}

long long orientation_of(const unsigned char* tiff, long long size) {
  return exif_orientation(tiff, size);
}
