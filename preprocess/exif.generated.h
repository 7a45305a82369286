// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
