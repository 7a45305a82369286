// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
typedef struct Span Span;
struct Span {
  unsigned long long address;
  long long size;
};
static_assert(sizeof(Span) == 16, "layout differs from NumPy's");
