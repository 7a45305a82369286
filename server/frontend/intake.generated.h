// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
#define CLASS_USUAL 0
#define CLASS_HUGE 1
#define CLASS_PROGRESSIVE 2
#define CLASS_LARGE_PROGRESSIVE 3
#define KIND_SEQUENTIAL 1
#define KIND_PROGRESSIVE 2
#define SEQUENTIAL_BYTES 272
#define PROGRESSIVE_BYTES 2696
#define RECORD_BYTES 2696
#define ENCODED -1
#define HUGE_PIXELS 16000000
#define LARGE_PROGRESSIVE_BYTES 400000
typedef struct Span Span;
struct Span {
  unsigned long long address;
  long long size;
};
static_assert(sizeof(Span) == 16, "layout differs from NumPy's");
typedef struct Header Header;
struct Header {
  int kind;
  int width;
  int height;
  int orientation;
  long long scratch_bytes;
};
static_assert(sizeof(Header) == 24, "layout differs from NumPy's");
typedef struct Item Item;
struct Item {
  unsigned long long source;
  long long size;
  unsigned long long record;
  long long record_bytes;
  long long scratch_bytes;
  unsigned long long digest;
  int layout;
  int width;
  int height;
  int pitch;
  int work_class;
  int views;
  long long tiled;
  unsigned long long offset;
};
static_assert(sizeof(Item) == 88, "layout differs from NumPy's");
