// What every kernel builds on: short type names, bitmaps, and sums over a warp or a block.
// Blocks are one-dimensional and a whole number of warps.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using i128 = __int128;

// KERNEL(256) name(arguments) declares a kernel for blocks of at most 256 threads.
// KERNEL(256, 4) also asks the compiler to leave registers for four blocks on a multiprocessor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
DEVICE u32 lanes_below() { return (1u << lane_id()) - 1; }
DEVICE i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 grid_threads() { return i64(gridDim.x) * blockDim.x; }

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T greater(T a, T b) { return a < b ? b : a; }

// A column with no bitmap has no nulls.
DEVICE bool is_valid(const u32* validity, i64 row) { return !validity || (validity[row >> 5] >> (row & 31) & 1); }

// Row numbers and group numbers take 4 or 8 bytes.
DEVICE i64 load_index(const void* indices, int width, i64 at) {
    return width == 4 ? static_cast<const i32*>(indices)[at] : static_cast<const i64*>(indices)[at];
}

DEVICE void store_index(void* indices, int width, i64 at, i64 index) {
    if (width == 4) static_cast<i32*>(indices)[at] = index;
    else static_cast<i64*>(indices)[at] = index;
}

// Reads a cell that other threads may be changing.
template <class T> DEVICE T peek(const T* cell) { return *static_cast<const volatile T*>(cell); }

// The last index below `count` whose element of the ascending `values` is at most `target`; 0 when there is none.
template <class T, class Index> DEVICE Index last_not_above(const T* values, Index count, T target) {
    Index low = 0;
    while (count > 1) {
        const Index half = count / 2;
        if (values[low + half] <= target) low += half;
        count -= half;
    }
    return low;
}

// The same for a whole warp with one target, searching 32 ways at a time. The first element must not be above it.
DEVICE u32 warp_last_not_above(const u32* values, u32 count, u32 target) {
    u32 low = 0;
    while (count > 1) {
        const u32 step = (count + WARP - 1) / WARP, mine = lane_id() * step;
        const u32 passed = step * (__popc(__ballot_sync(ALL_LANES, mine < count && values[low + mine] <= target)) - 1);
        low += passed;
        count = lesser(step, count - passed);
    }
    return low;
}

template <class T> DEVICE T warp_inclusive_sum(T value) {
    for (int step = 1; step < WARP; step *= 2) {
        const T other = __shfl_up_sync(ALL_LANES, value, step);
        if (lane_id() >= step) value += other;
    }
    return value;
}

template <class T> DEVICE T warp_sum(T value) {
    for (int step = WARP / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// The sum of `value` over the threads before this one, and in `total` over the block. Every thread must call it.
// It is a barrier, and may be called again at once.
template <class T> DEVICE T block_exclusive_sum(T value, T& total) {
    __shared__ T warp_totals[WARP];
    const T inclusive = warp_inclusive_sum(value);
    __syncthreads();
    if (lane_id() == WARP - 1) warp_totals[warp_id()] = inclusive;
    __syncthreads();
    T before = inclusive - value;
    total = 0;
    for (int warp = 0; warp < int(blockDim.x) / WARP; ++warp) {
        if (warp < warp_id()) before += warp_totals[warp];
        total += warp_totals[warp];
    }
    return before;
}
