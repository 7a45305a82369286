// Reads whole files, one after another, into one buffer. The benchmark row "Detector, paths" depends
// on this file: Python hands the GIL over several times for each file, and reaches 0.4 of its rate.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NO_ROOM = -2 };

static long long read_file(const char* path, char* to, long long room, long long most) {
  struct stat about;
  // Opening a pipe would wait for its writer, and closing it again would hang up on it.
  if (stat(path, &about) || !S_ISREG(about.st_mode) || !about.st_size || about.st_size > most)
    return NOT_READ;
  if (about.st_size >= room) return NO_ROOM;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return NOT_READ;
  const long long size = read(file, to, about.st_size + 1);  // one more shows a file that grew
  close(file);
  return size == about.st_size ? size : NOT_READ;
}

// Gives the number of paths that it has dealt with, which is at least one.
long long read_files(const char* const* paths, long long count, char* buffer, long long capacity,
                     long long most, long long* sizes) {
  long long used = 0;
  for (long long i = 0; i < count; i++) {
    sizes[i] = read_file(paths[i], buffer + used, capacity - used, most);
    if (sizes[i] == NO_ROOM && used) return i;
    if (sizes[i] < 0) sizes[i] = NOT_READ;
    else used += sizes[i];
  }
  return count;
}
