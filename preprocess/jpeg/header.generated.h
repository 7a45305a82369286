// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
#define TILES 0
#define INTERVALS 1
#define GROUPS 2
#define CHUNKS 3
#define CHUNK_BLOCKS 1024
#define TILE_BYTES 12288
#define TILE_SUBSEQUENCES 224
#define SUBSEQUENCE_BYTES 24
#define SUMMARY_BYTES 16
#define GROUP_BLOCKS 128
#define GROUP_PIXELS 8192
#define TABLE_SET_BYTES 9216
#define CODING_BYTES 30720
#define MAX_SCANS 64
#define MAX_SCAN_BYTES 4194304
#define SCAN_STATE_BYTES 7376
#define SCAN_READ_AHEAD 512
#define TILE_SCRATCH 17680
#define GROUP_SCRATCH 9732
#define IMAGE_SCRATCH 35840
#define LAYOUT_RGB 0
#define LAYOUT_BGR 1
#define LAYOUT_GREY 2
#define LAYOUT_NV12 3
#define LAYOUT_YCBCR_PLANES 4
#define LAYOUT_RGB_PLANES 5
#define LAYOUT_RGBX 6
#define KIND_HOST 0
#define KIND_SEQUENTIAL 1
#define KIND_PROGRESSIVE 2
#define KIND_TOO_MANY_PIXELS 3
#define KIND_TOO_MANY_SEGMENTS 4
#define RECORD_BYTES 2696
typedef struct Span Span;
struct Span {
  unsigned long long address;
  long long size;
};
static_assert(sizeof(Span) == 16, "layout differs from NumPy's");
typedef struct Bounds Bounds;
struct Bounds {
  long long pixels;
  long long segments;
  long long scans;
};
static_assert(sizeof(Bounds) == 24, "layout differs from NumPy's");
typedef struct Header Header;
struct Header {
  int kind;
  int width;
  int height;
  int orientation;
  long long scratch_bytes;
};
static_assert(sizeof(Header) == 24, "layout differs from NumPy's");
typedef struct Picture Picture;
struct Picture {
  unsigned long long plane[3];
  int pitch[3];
  int width;
  int height;
  int layout;
  unsigned char step_x[3];
  unsigned char step_y[3];
};
static_assert(sizeof(Picture) == 56, "layout differs from NumPy's");
typedef struct Jpeg Jpeg;
struct Jpeg {
  unsigned int scan_start[3];
  unsigned int scan_end[3];
  unsigned int table_at[3][3];
  int table_sets;
  int work[4][3];
  unsigned long long picture[7];
  int scans;
  int mcus[3];
  int mcu_columns[3];
  int mcu_blocks[3];
  int interval_mcus[3];
  unsigned int order[3];
  int scan_of[3];
  int across[3];
  int down[3];
};
static_assert(sizeof(Jpeg) == 272, "layout differs from NumPy's");
typedef struct Scan Scan;
struct Scan {
  unsigned int start;
  unsigned int end;
  unsigned int table_at[3];
  int blocks;
  int interval_blocks;
  unsigned int scratch_at;
  unsigned char members;
  unsigned char first;
  unsigned char last;
  unsigned char shift;
  unsigned char refines;
};
static_assert(sizeof(Scan) == 40, "layout differs from NumPy's");
typedef struct ProgressiveJpeg ProgressiveJpeg;
struct ProgressiveJpeg {
  unsigned long long picture[7];
  unsigned int scratch_bytes;
  int blocks;
  int columns[3];
  int rows[3];
  int across[3];
  int down[3];
  int mcu_columns;
  unsigned int quantiser_at[3];
  int scan_count;
  Scan scans[64];
};
static_assert(sizeof(ProgressiveJpeg) == 2696, "layout differs from NumPy's");
