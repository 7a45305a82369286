#include "exif.h"

long long orientation_of(const unsigned char* tiff, long long size) {
  return exif_orientation(tiff, size);
}
