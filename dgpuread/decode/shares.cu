// Turns a count for each strip into the sum over the leaf's strips before it, in place.
//
// A block owns a leaf's strips and its Share, and a thread reads its counts before it overwrites them.
#include "decode/pages.cuh"

constexpr int THREADS = 1024;
constexpr int ITEMS = 4;

// Strips from `strips` on have no count. With `are_sizes`, the total and the largest count go to the Share.
KERNEL(THREADS) sum_by_leaf(Share* shares, i64* counts, u32 strips, bool are_sizes) {
    Share& share = shares[blockIdx.x];
    const u32 end = lesser(share.end_strip, strips);
    i64 before = 0, largest = 0, total;
    for (u32 done = ~share.first_strip_inverted; done < end; done += THREADS * ITEMS, before += total) {
        const u32 first = done + threadIdx.x * ITEMS;
        i64 own[ITEMS], sum = 0;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) sum += own[i] = first + i < end ? counts[first + i] : 0;
        sum = before + block_exclusive_sum(sum, total);
#pragma unroll
        for (int i = 0; i < ITEMS; sum += own[i++])
            if (first + i < end) counts[first + i] = sum, largest = greater(largest, own[i]);
    }
    if (!are_sizes || !before) return;
    for (int step = WARP / 2; step; step /= 2) largest = greater(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    if (lane_id() == 0) atomicMax(&share.largest, u64(largest));
    if (threadIdx.x == 0) share.size = before;
}
