// Walks a run of ordinary files with short names in a tar file. tar.py does all the rest.
#include <string.h>

enum { BLOCK = 512, SIZE = 124, CHECKSUM = 148, KIND = 156, PREFIX = 345 };

// -1 unless it is digits, padded with NULs or spaces.
static long long octal(const char* field, int length) {
  long long value = 0;
  int i = 0;
  while (i < length && field[i] >= '0' && field[i] <= '7') value = 8 * value + field[i++] - '0';
  if (!i) return -1;
  for (; i < length; i++)
    if (field[i] && field[i] != ' ') return -1;
  return value;
}

// -1 unless a sound header lies at `at`.
static long long size_at(const char* data, long long length, long long at) {
  if (at + BLOCK > length) return -1;
  const unsigned char* header = (const unsigned char*)data + at;
  int sum = 0;
  for (int i = 0; i < BLOCK; i++) sum += header[i];
  for (int i = CHECKSUM; i < KIND; i++) sum += ' ' - header[i];
  return sum == octal(data + at + CHECKSUM, KIND - CHECKSUM) ? octal(data + at + SIZE, 12) : -1;
}

static long long after(long long header, long long size) {
  return header + BLOCK + (size + BLOCK - 1) / BLOCK * BLOCK;
}

// Gives how many it found, with each one's name and a NUL, and its start and size.
long long plain_files(const char* data, long long length, long long offset, char* names,
                      long long* spans) {
  long long count = 0;
  for (long long at = 0; count < MOST_FILES; count++) {
    long long size = size_at(data, length, at);
    if (size >= 0 && data[at + KIND] == 'x') {  // a pax header, which most often holds only times
      const char* records = data + at + BLOCK;
      at = after(at, size);
      if (at > length || memmem(records, size, "path=", 5) || memmem(records, size, "size=", 5))
        break;
      size = size_at(data, length, at);
    }
    if (size < 0 || data[at + KIND] != '0' || data[at + PREFIX]) break;
    const size_t letters = strnlen(data + at, NAME_BYTES);
    if (!letters || data[at + letters - 1] == '/') break;
    memcpy(names, data + at, letters);
    names[letters] = 0;
    names += letters + 1;
    *spans++ = offset + at + BLOCK;
    *spans++ = size;
    at = after(at, size);
  }
  return count;
}
