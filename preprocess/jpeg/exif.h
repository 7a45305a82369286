// The orientation tag of an EXIF block.

static unsigned exif_number(const unsigned char* at, int bytes, int little_endian) {
  unsigned value = 0;
  for (int i = 0; i < bytes; i++) value = value << 8 | at[little_endian ? bytes - 1 - i : i];
  return value;
}

// 1 to 8, from a TIFF header and what follows it. Missing or broken EXIF means 1, upright.
// Only the first directory counts: the next one describes the thumbnail.
static int exif_orientation(const unsigned char* tiff, long long size) {
  enum { ORIENTATION = 0x0112, ENTRY_BYTES = 12 };
  enum { BYTE = 1, SHORT = 3, LONG = 4, SIGNED_SHORT = 8, SIGNED_LONG = 9 };
  if (size < 8 || tiff[0] != tiff[1] || (tiff[0] != 'I' && tiff[0] != 'M')) return 1;
  const int little = tiff[0] == 'I';
  long long at = exif_number(tiff + 4, 4, little) + 2LL;
  if (at > size) return 1;
  for (int left = exif_number(tiff + at - 2, 2, little); left && at + 4 <= size; left--) {
    if (exif_number(tiff + at, 2, little) == ORIENTATION) {
      // The standard asks for a SHORT, but writers use every integer type.
      const int type = exif_number(tiff + at + 2, 2, little);
      const int bytes = type == SHORT || type == SIGNED_SHORT ? 2
                        : type == LONG || type == SIGNED_LONG ? 4
                                                              : type == BYTE;
      const unsigned value = at + 8 + bytes <= size ? exif_number(tiff + at + 8, bytes, little) : 1;
      return value >= 1 && value <= 8 ? value : 1;
    }
    at += ENTRY_BYTES;
  }
  return 1;
}
