// Threads take files in order, and copy each to its place. They last for one batch, so a fork
// finds none, and they never need Python's lock.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

typedef struct {
  const Span* files;
  const unsigned long long* edges;
  char* target;
  long long count;
  atomic_llong next, helpers_wanted;
  pthread_t first_helper;
  int has_helper;
  atomic_char done[];  // file
} Copying;
static_assert(sizeof(Copying) <= STATE_BYTES, "staging.py reserves too little");

static void copy_before(Copying* copying, long long end) {
  for (long long index; copying->next < end && (index = copying->next++) < copying->count;) {
    const Span file = copying->files[index];
    memcpy(copying->target + copying->edges[index], (const void*)file.address, file.size);
    copying->done[index] = 1;
  }
}

static void* help(void* state);

// Without a thread the others do its share.
static int start_helper(Copying* copying, pthread_t* thread) {
  return copying->helpers_wanted-- > 0 && !pthread_create(thread, NULL, help, copying);
}

// Each starts two more, so that the caller need start only one.
static void* help(void* state) {
  pthread_t threads[2];
  int started = 0;
  while (started < 2 && start_helper(state, threads + started)) started++;
  copy_before(state, ((Copying*)state)->count);
  while (started) pthread_join(threads[--started], NULL);
  return NULL;
}

// `copying` is zeroed, and has a byte for each file at its end.
long long start_copying(Copying* copying, const Span* files, const unsigned long long* edges,
                        char* target, long long count, long long helpers) {
  copying->files = files, copying->edges = edges, copying->target = target;
  copying->count = count, copying->helpers_wanted = helpers;
  copying->has_helper = start_helper(copying, &copying->first_helper);
  return 0;
}

long long copy_through(Copying* copying, long long end) {
  copy_before(copying, end);
  for (long long index = 0; index < end; index++) {
    while (!copying->done[index]) sched_yield();
  }
  return 0;
}

long long stop_copying(Copying* copying) {
  copying->next = copying->count;
  return copying->has_helper ? pthread_join(copying->first_helper, NULL) : 0;
}
