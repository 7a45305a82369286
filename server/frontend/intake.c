// Turns the headers of a call's files into items.

static int work_class(const Header* header, long long size) {
  if (header->kind == KIND_PROGRESSIVE)
    return size > LARGE_PROGRESSIVE_BYTES ? CLASS_LARGE_PROGRESSIVE : CLASS_PROGRESSIVE;
  return (long long)header->width * header->height > HUGE_PIXELS ? CLASS_HUGE : CLASS_USUAL;
}

// A file that the kernels do not take keeps a zeroed item. `digests` may be null. Tells whether
// they take all, and in one work class.
long long describe_files(const Span* files, const Header* headers, const char* records,
                         const unsigned long long* digests, long long count, long long most_bytes,
                         Item* items) {
  int alike = 1;
  for (long long i = 0; i < count; i++) {
    const Header* header = headers + i;
    const int sequential = header->kind == KIND_SEQUENTIAL;
    if (!(sequential || header->kind == KIND_PROGRESSIVE) || files[i].size > most_bytes) {
      alike = 0;
      continue;
    }
    items[i] = (Item){
        .source = files[i].address,
        .size = files[i].size,
        .record = (unsigned long long)(records + i * RECORD_BYTES),
        .record_bytes = sequential ? SEQUENTIAL_BYTES : PROGRESSIVE_BYTES,
        .scratch_bytes = header->scratch_bytes,
        .digest = digests ? digests[i] : 0,
        .layout = ENCODED,
        .width = header->width,
        .height = header->height,
        .work_class = work_class(header, files[i].size),
    };
    alike &= items[i].work_class == items->work_class;
  }
  return alike;
}
