// CRC-32 in parallel. A CRC is a polynomial remainder, and so linear: that of a message is the XOR of the remainders of
// its parts, each multiplied by x to the number of bits that follow the part.
//
// A `remainder` here leaves out the inversions with which the standard CRC-32 starts and ends.
#include "decode/bytes.cuh"

constexpr u32 CRC_POLYNOMIAL = 0xEDB88320u;
constexpr u32 CRC_ONE = 1u << 31;  // bit 31 stands for 1, and bit 0 for x^31
constexpr u32 CRC_ROW = 4 * WARP;  // the bytes that a warp takes in one step, a word for each lane
constexpr int CRC_ROWS_IN_FLIGHT = 8;

DEVICE constexpr u32 crc_multiply(u32 a, u32 b) {
    u32 product = 0;
#pragma unroll 4
    for (; b; b <<= 1, a = a >> 1 ^ (a & 1 ? CRC_POLYNOMIAL : 0))
        if (b >> 31) product ^= a;
    return product;
}

// For each n, the factor that appends 2^n zero bytes. The compiler works them out.
struct CrcPowers {
    u32 of_bit[32];

    DEVICE constexpr CrcPowers() : of_bit{CRC_ONE >> 8} {
        for (int bit = 1; bit < 32; ++bit) of_bit[bit] = crc_multiply(of_bit[bit - 1], of_bit[bit - 1]);
    }
};
__device__ constexpr CrcPowers CRC_POWERS;

// The remainder of a message after so many zero bytes are appended to it.
DEVICE u32 crc_append_zeros(u32 remainder, u32 bytes) {
#pragma unroll 1
    for (; bytes; bytes &= bytes - 1) remainder = crc_multiply(remainder, CRC_POWERS.of_bit[__ffs(bytes) - 1]);
    return remainder;
}

// The remainder of a message after a part is appended to it, given that part's size and standard CRC-32.
DEVICE u32 crc_append(u32 remainder, u32 crc, u32 bytes) { return crc_append_zeros(~remainder, bytes) ^ ~crc; }

// Appends a row of zeros by four lookups.
struct CrcTables {
    u32 products[4][256];

    // The whole block calls this.
    DEVICE void build() {
        const u32 power = crc_append_zeros(CRC_ONE, CRC_ROW);
        for (u32 i = threadIdx.x; i < 4 * 256; i += blockDim.x)
            products[i / 256][i % 256] = crc_multiply(i % 256 << i / 256 * 8, power);
        __syncthreads();
    }
    DEVICE u32 advance(u32 value) const {
        return products[0][value & 255] ^ products[1][value >> 8 & 255] ^ products[2][value >> 16 & 255] ^ products[3][value >> 24];
    }
};

// What the bytes from `begin` to `end` add to the remainder of all `size` bytes of `data`. The whole warp calls this.
DEVICE u32 warp_crc_part(const CrcTables& tables, const u8* data, u32 size, u32 begin, u32 end) {
    u32 remainder = 0, at = begin + 4 * lane_id(), last = size;
    const auto add = [&](u32 word) {
        remainder = tables.advance(remainder) ^ word;
        last = at, at += CRC_ROW;
    };
    // Only a lane's first and last words can touch the edges of the data. The others need no check, and so no branch
    // that would make each load wait for the one before.
    if (at < end) add(load_within(data, end, at));
    while (at + CRC_ROWS_IN_FLIGHT * CRC_ROW <= end) {
        u32 words[CRC_ROWS_IN_FLIGHT];
#pragma unroll
        for (int row = 0; row < CRC_ROWS_IN_FLIGHT; ++row) words[row] = load32(data + at + row * CRC_ROW);
#pragma unroll
        for (int row = 0; row < CRC_ROWS_IN_FLIGHT; ++row) add(words[row]);
    }
    while (at < end) add(load_within(data, end, at));
    remainder = crc_append_zeros(remainder, size - last);
    for (int step = WARP / 2; step; step /= 2) remainder ^= __shfl_xor_sync(ALL_LANES, remainder, step);
    return remainder;
}
