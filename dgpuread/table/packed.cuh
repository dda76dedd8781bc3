// Reads the packed bytes of many buffers without making them. packed.py describes the layout.
#include "cuda/common.cuh"

constexpr int VECTOR_BYTES = 16;

// Buffer i has sizes[i] bytes at the address sources[i], and lies at starts[i] of the packed bytes.
// The starts ascend from 0, and are multiples of 16.
struct Buffers {
    const u64* sources;
    const i64* sizes;
    const i64* starts;
    i64 count;
};

// The first 16 of the `size` bytes at `source`, with zeros for those past the end. Sources may have any alignment.
DEVICE uint4 load_vector(const u8* source, i64 size) {
    if (size >= VECTOR_BYTES && u64(source) % 16 == 0) return *reinterpret_cast<const uint4*>(source);
    if (size >= VECTOR_BYTES && u64(source) % 4 == 0) {
        const u32* words = reinterpret_cast<const u32*>(source);
        return {words[0], words[1], words[2], words[3]};
    }
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < VECTOR_BYTES; ++i)
        if (i < size) words[i / 4] |= u32(source[i]) << 8 * (i % 4);
    return {words[0], words[1], words[2], words[3]};
}

// The 16 packed bytes from `at`, which is a multiple of 16. Those between buffers, and after the last, are zeros.
// `buffer` is the number of one that starts at or before `at`, and is moved on to the last that does.
DEVICE uint4 load_packed(const Buffers& buffers, i64& buffer, i64 at) {
    while (buffer + 1 < buffers.count && buffers.starts[buffer + 1] <= at) ++buffer;
    const i64 offset = at - buffers.starts[buffer];
    return load_vector(reinterpret_cast<const u8*>(buffers.sources[buffer] + offset), buffers.sizes[buffer] - offset);
}
