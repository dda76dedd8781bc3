// Runs a kernel's blocks one after another, with a fiber for each thread.
#pragma once
#include <stddef.h>

#include <utility>

struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Kernel {
    void* function;
    void (*call)(void* function, void** arguments);
    size_t argument_count;
    size_t argument_sizes[32];
};

enum Exchange { SHUFFLE, BALLOT, MATCH };

void run_grid(const Kernel& kernel, void** arguments, Dim3 grid, unsigned threads);
int block_barrier(int vote);  // returns the sum of the votes
unsigned long long warp_exchange(unsigned mask, Exchange kind, unsigned long long value, int source_lane);
void yield_thread();
[[noreturn]] void emulator_fault(const char* cause);
