// Copies many buffers into one. The packed bytes are made a window at a time, and the window may be in device memory
// or in pinned host memory. A thread owns VECTORS runs of 16 bytes of the window, so no two threads write the same byte.
#include "table/packed.cuh"

constexpr int THREADS = 256;
constexpr int VECTORS = 4;
constexpr int TILE_BYTES = THREADS * VECTOR_BYTES * VECTORS;

// `window_start` and `window_bytes` are multiples of 16.
KERNEL(THREADS) pack_buffers(Buffers buffers, i64 window_start, i64 window_bytes, u8* window) {
    i64 at = i64(blockIdx.x) * TILE_BYTES + threadIdx.x * VECTOR_BYTES;
    i64 buffer = last_not_above(buffers.starts, buffers.count, window_start + at);
    for (int i = 0; i < VECTORS && at < window_bytes; ++i, at += THREADS * VECTOR_BYTES)
        *reinterpret_cast<uint4*>(window + at) = load_packed(buffers, buffer, window_start + at);
}
