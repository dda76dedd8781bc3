// Moves the bodies of pages, which the host sent end to end, to their places.
// The blocks of one column of the grid share a page, and a thread owns each byte that it copies.
#include "cuda/common.cuh"

constexpr int THREADS = 256;
constexpr int PART_BYTES = 16384;

// Page i has the bytes from bounds[i] to bounds[i + 1], and goes to the address bodies[i].
KERNEL(THREADS) place_bodies(const u8* bytes, const i64* bounds, u8* const* bodies) {
    const i64 start = bounds[blockIdx.x], stop = lesser(bounds[blockIdx.x + 1] - start, i64(blockIdx.y + 1) * PART_BYTES);
    for (i64 at = i64(blockIdx.y) * PART_BYTES + threadIdx.x; at < stop; at += THREADS)
        bodies[blockIdx.x][at] = bytes[start + at];
}
