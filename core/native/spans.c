// Where Python's buffers lie. Python passes in the three functions of its stable ABI that this needs.

typedef struct {
  void* address;
  void* owner;
  long long size;
  void* rest[8];
} Buffer;  // Py_buffer

typedef struct {
  void* (*get_item)(void* list, long long index);
  int (*get_buffer)(void* object, Buffer* buffer, int flags);
  void (*release_buffer)(Buffer* buffer);
} Python;

// Stops at an object that is not contiguous bytes, for which Python has then raised an error.
long long find_spans(const Python* python, void* list, long long count, Span* spans) {
  for (long long index = 0; index < count; index++) {
    Buffer buffer;
    if (python->get_buffer(python->get_item(list, index), &buffer, 0)) return -1;
    spans[index] = (Span){(unsigned long long)buffer.address, buffer.size};
    python->release_buffer(&buffer);
  }
  return 0;
}
