// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
#define MOST_FILES 1024
#define REST_BYTES 1048576
#define REQUEST_ID 10
#define REQUEST_MODEL 18
#define REQUEST_IMAGES 26
#define REQUEST_OPTIONS 34
#define REQUEST_TIMEOUT_MS 40
#define IMAGE_ID 10
#define IMAGE_ENCODED 18
#define IMAGE_RAW 34
#define IMAGE_OPTIONS 26
#define RESPONSE_ID 10
#define RESPONSE_MODEL 18
#define RESPONSE_MODEL_VERSION 26
#define RESPONSE_RESULTS 34
#define RESPONSE_ERROR 42
#define RESPONSE_TIMING 50
#define RESULT_ID 10
#define RESULT_WIDTH 16
#define RESULT_HEIGHT 24
#define RESULT_DETECTIONS 34
#define RESULT_ERROR 42
#define RESULT_PARTIAL 48
#define LIST_DETECTIONS 10
#define DETECTION_LABEL 10
#define DETECTION_CLASS_ID 16
#define DETECTION_SCORE 24
#define DETECTION_BOX 34
#define DETECTION_REGION 42
#define DETECTION_KEYPOINTS 50
#define DETECTION_ZONES 58
typedef struct Span Span;
struct Span {
  unsigned long long address;
  long long size;
};
static_assert(sizeof(Span) == 16, "layout differs from NumPy's");
typedef struct Split Split;
struct Split {
  long long count;
  long long with_options;
  long long edges[1024][2];
};
static_assert(sizeof(Split) == 16400, "layout differs from NumPy's");
typedef struct Answer Answer;
struct Answer {
  unsigned long long extras;
  int width;
  int height;
  int partial;
  int failed;
};
static_assert(sizeof(Answer) == 24, "layout differs from NumPy's");
