// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
#define FLAGGED -1
#define HEADER_BYTES 152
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
typedef struct Viewing Viewing;
struct Viewing {
  unsigned long long address;
  long long sizes[3];
  long long scratch_bytes;
  int count;
  int stride;
  long long tiled;
};
static_assert(sizeof(Viewing) == 56, "layout differs from NumPy's");
typedef struct Shape Shape;
struct Shape {
  long long work_class;
  long long count;
  long long views;
  long long stride;
  long long cost;
  long long size;
  long long payloads_at;
  long long answers_at;
  long long edges[6];
};
static_assert(sizeof(Shape) == 112, "layout differs from NumPy's");
