// Finds where the buffers in a list lie, for the C files that take whole batches. Every benchmark
// row of "Detector" depends on it, since NumPy needs 3 µs to find one address. It calls
// two functions of Python's stable ABI, which are passed in so that the build needs no headers.

typedef void* ListItem(void* list, long long index);  // PyList_GetItem
typedef int ReadBuffer(void* object, void* address, long long* size);  // PyObject_AsReadBuffer

// Stops at an object that is not contiguous bytes, for which Python has then raised an error.
long long find_spans(ListItem* item, ReadBuffer* read, void* list, long long count, Span* spans) {
  for (long long index = 0; index < count; index++)
    if (read(item(list, index), &spans[index].address, &spans[index].size)) return -1;
  return 0;
}
