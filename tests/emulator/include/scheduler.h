// What compiled kernels share with scheduler.cpp.
#pragma once

struct uint3 { unsigned x, y, z; };
struct dim3 { unsigned x = 1, y = 1, z = 1; };

#pragma GCC visibility push(default)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

constexpr int SLOT_BYTES = 64;
struct Deposits {
  unsigned present;  // the lanes that took part; other slots hold leftovers
  alignas(16) char slots[32][SLOT_BYTES];
};
struct Votes { int yes, voters; };
struct Kernel {
  void (*call)(void** arguments);
  void (*touch_shared)();
  int count;
  const int* parameters;  // sizes in bytes, negated for floating point
};

extern int lane;
extern char dynamic_shared[];

Votes barrier(bool vote);
const Deposits& exchange(unsigned mask, const void* value, int size);
unsigned converged_lanes();
void yield();
[[noreturn]] void fail(const char* format, ...);

}  // namespace emulator
#pragma GCC visibility pop
