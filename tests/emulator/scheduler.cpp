// Runs a grid: blocks one after another, and a block's threads as fibers. A warp runs until all its
// lanes wait at __syncthreads or have exited, and only then does the next warp start.
#include "include/scheduler.h"

#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

// Saves the System V callee-saved registers on this stack and resumes another.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

constexpr int JUNK = 0x7F, CANARY_BYTES = 1024;
constexpr unsigned FLUSH_SUBNORMALS = 0x8040;  // CuPy always compiles with -ftz=true
constexpr int STACK_BYTES = 128 * 1024 + 320;  // not a power of two, to spread over cache sets

int lane;
alignas(1024) char dynamic_shared[228 * 1024 + CANARY_BYTES];

namespace {

// One warp-wide operation. A lane holds on to it, to read it, until that lane joins the next.
struct Meeting {
  unsigned mask, holders;
  bool open;
  Deposits deposits;
};
struct Warp {
  unsigned alive, ready, at_barrier, yielded, converging;
  Meeting meetings[32];
};
struct Thread {
  void* stack;
  uint3 index;
  Meeting* meeting;
  void* call_site;
  unsigned converged;
};
struct Span { char* start; size_t size; };

alignas(16) char stacks[1024][STACK_BYTES];
Thread threads[1024], *thread;
Warp warps[32], *warp;
void* scheduler_stack;
const Kernel* kernel;
void** arguments;
bool reverse;
Votes votes, last_votes;
Span static_shared;
sigjmp_buf failure;
char message[512];
pid_t launching_thread;
struct sigaction previous_action;

// Passes straight to the warp's next ready lane, or to the scheduler when there is none.
void switch_from(void** save) {
  if (!warp->ready) return switch_stack(save, scheduler_stack);
  lane = reverse ? 31 - __builtin_clz(warp->ready) : __builtin_ctz(warp->ready);
  warp->ready &= ~(1u << lane);
  thread = &threads[(warp - warps) * 32 + lane];
  threadIdx = thread->index;
  if (save != &thread->stack) switch_stack(save, thread->stack);
}

void close_if_complete(Meeting& meeting) {
  if (!meeting.open || (meeting.mask & warp->alive & ~meeting.deposits.present)) return;
  meeting.open = false;
  warp->ready |= meeting.deposits.present;
}

void leave_meeting() {
  if (thread->meeting) thread->meeting->holders &= ~(1u << lane);
  thread->meeting = nullptr;
}

Meeting& meeting_for(unsigned mask) {
  for (Meeting& meeting : warp->meetings) {
    if (meeting.open && meeting.mask == mask) return meeting;
    if (!meeting.mask) break;  // never used, nor any after it
  }
  Meeting* meeting = warp->meetings;
  while (meeting->holders) ++meeting;
  meeting->mask = mask, meeting->open = true, meeting->deposits.present = 0;
  return *meeting;
}

void run_thread() {
  kernel->call(arguments);
  leave_meeting();
  warp->alive &= ~(1u << lane);
  for (Meeting& meeting : warp->meetings) {
    if (!meeting.mask) break;
    close_if_complete(meeting);
  }
  switch_from(&thread->stack);
}

// Lanes count as converged if they wait at the same __activemask() when no other lane can run.
void release_converging() {
  Thread* lanes = &threads[(warp - warps) * 32];
  for (int i = 0; i < 32; ++i) {
    if (!(warp->converging >> i & 1)) continue;
    lanes[i].converged = 0;
    for (int j = 0; j < 32; ++j)
      if (warp->converging >> j & 1 && lanes[j].call_site == lanes[i].call_site)
        lanes[i].converged |= 1u << j;
  }
  warp->ready = warp->converging, warp->converging = 0;
}

void run_warp() {
  warp->ready |= warp->yielded, warp->yielded = 0;
  while (warp->ready) {
    switch_from(&scheduler_stack);
    if (warp->converging) release_converging();
  }
  if (warp->yielded || warp->alive == warp->at_barrier) return;
  fail("deadlock: lanes %08x of warp %d wait for lanes that wait elsewhere",
       warp->alive & ~warp->at_barrier, int(warp - warps));
}

void run_block(int size) {
  const int warp_count = (size + 31) / 32;
  for (int i = 0; i < size; ++i) {
    void** top = reinterpret_cast<void**>(stacks[i] + STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(run_thread);
    threads[i].stack = top - 8;
    threads[i].meeting = nullptr;
  }
  for (int i = 0; i < warp_count; ++i) {
    Warp& fresh = warps[i];
    fresh.alive = fresh.ready = size - 32 * i >= 32 ? ~0u : (1u << size % 32) - 1;
    fresh.at_barrier = fresh.yielded = fresh.converging = 0;
    for (Meeting& meeting : fresh.meetings) {
      if (!meeting.mask) break;
      meeting.mask = meeting.holders = meeting.open = 0;
    }
  }
  votes = {};
  for (unsigned alive = 1; alive;) {
    unsigned yielded = alive = 0;
    for (int i = 0; i < warp_count; ++i) {
      warp = &warps[reverse ? warp_count - 1 - i : i];
      run_warp();
      alive |= warp->alive, yielded |= warp->yielded;
    }
    if (yielded) continue;
    last_votes = votes, votes = {};
    for (int i = 0; i < warp_count; ++i) warps[i].ready = warps[i].alive, warps[i].at_barrier = 0;
  }
}

void run_grid(int shared_bytes) {
  int size = 0;
  for (unsigned z = 0; z < blockDim.z; ++z)
    for (unsigned y = 0; y < blockDim.y; ++y)
      for (unsigned x = 0; x < blockDim.x; ++x) threads[size++].index = {x, y, z};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        memset(static_shared.start, JUNK, static_shared.size);
        memset(dynamic_shared, JUNK, shared_bytes + CANARY_BYTES);
        run_block(size);
        const char* canary = dynamic_shared + shared_bytes;
        if (*canary != JUNK || memcmp(canary, canary + 1, CANARY_BYTES - 1))
          fail("write past %d bytes of dynamic shared memory", shared_bytes);
      }
}

// __shared__ is compiled as thread_local, so it is exactly the kernel's library's TLS segment.
int find_static_shared(dl_phdr_info* library, size_t, void*) {
  bool holds_kernel = false;
  size_t size = 0;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    holds_kernel |= size_t(kernel) - library->dlpi_addr - segment.p_vaddr < segment.p_memsz;
    if (segment.p_type == PT_TLS) size = segment.p_memsz;
  }
  static_shared = {static_cast<char*>(library->dlpi_tls_data), size};
  return holds_kernel;
}

void on_fault(int, siginfo_t* fault, void*) {
  if (gettid() == launching_thread) fail("illegal memory access at %p", fault->si_addr);
  sigaction(SIGSEGV, &previous_action, nullptr);
}

}  // namespace

Votes barrier(bool vote) {
  votes.yes += vote, ++votes.voters;
  warp->at_barrier |= 1u << lane;
  switch_from(&thread->stack);
  return last_votes;
}

const Deposits& exchange(unsigned mask, const void* value, int size) {
  if (!(mask >> lane & 1)) fail("lane %d is not in its own mask %08x", lane, mask);
  leave_meeting();
  Meeting& meeting = *(thread->meeting = &meeting_for(mask));
  meeting.holders |= 1u << lane, meeting.deposits.present |= 1u << lane;
  memcpy(meeting.deposits.slots[lane], value, size);
  close_if_complete(meeting);
  switch_from(&thread->stack);
  return meeting.deposits;
}

unsigned converged_lanes() {
  thread->call_site = __builtin_return_address(0);
  warp->converging |= 1u << lane;
  switch_from(&thread->stack);
  return thread->converged;
}

void yield() {
  warp->yielded |= 1u << lane;
  switch_from(&thread->stack);
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int length = vsnprintf(message, sizeof message / 2, format, values);
  va_end(values);
  snprintf(message + strnlen(message, length), sizeof message / 2,
           ", in block (%u, %u, %u), thread (%u, %u, %u)", blockIdx.x, blockIdx.y, blockIdx.z,
           threadIdx.x, threadIdx.y, threadIdx.z);
  siglongjmp(failure, 1);
}

// Returns what went wrong, or null. One launch at a time.
extern "C" const char* launch(const Kernel* launched, void** values, const dim3* grid,
                              const dim3* block, int shared_bytes, int last_to_first) {
  kernel = launched, arguments = values, reverse = last_to_first;
  gridDim = *grid, blockDim = *block;
  kernel->touch_shared();
  dl_iterate_phdr(find_static_shared, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO;
  launching_thread = gettid();
  sigaction(SIGSEGV, &action, &previous_action);
  message[0] = 0;
  const unsigned float_mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(float_mode | FLUSH_SUBNORMALS);
  if (!sigsetjmp(failure, 1)) run_grid(shared_bytes);
  __builtin_ia32_ldmxcsr(float_mode);
  sigaction(SIGSEGV, &previous_action, nullptr);
  return message[0] ? message : nullptr;
}

// What -fsanitize calls. Handling these here turns a fault into an exception with a line number.
struct Place { const char* file; unsigned line; };
#define HANDLE(check, text) \
  extern "C" void __ubsan_handle_##check(Place* at) { fail(text " at %s:%u", at->file, at->line); }
HANDLE(type_mismatch_v1, "misaligned address")
HANDLE(shift_out_of_bounds, "shift count out of range")
HANDLE(out_of_bounds, "array index out of bounds")

}  // namespace emulator
