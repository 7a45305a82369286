// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
typedef struct Axis Axis;
struct Axis {
  unsigned long long first;
  unsigned long long weights;
  long long count;
  long long taps;
  long long stride;
};
static_assert(sizeof(Axis) == 40, "layout differs from NumPy's");
