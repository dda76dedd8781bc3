// The CRC-32 of each page as stored. A CRC is linear: that of a page is the sum of its pieces' CRCs, each multiplied
// by x to the number of bits that follow the piece.
//
// A warp owns a tile of a page and a thread a piece of it. Pieces meet only in an atomic XOR.
#include "decode/pages.cuh"

constexpr u32 PIECE = 512;
constexpr u32 TILE = WARP * PIECE;
constexpr u32 POLYNOMIAL = 0xEDB88320u;  // bit 31 stands for 1, and bit 0 for x^31

DEVICE u32 times_x(u32 a) { return a >> 1 ^ (a & 1 ? POLYNOMIAL : 0); }

DEVICE u32 multiply(u32 a, u32 b) {
    u32 product = 0;
    for (; b; b <<= 1, a = times_x(a))
        if (b >> 31) product ^= a;
    return product;
}

KERNEL(WARP) checksum_pages(const Header* headers, u32 count, const u32* first_tiles, u32* checksums) {
    const u32 page = warp_last_not_above(first_tiles, count, blockIdx.x), size = headers[page].stored_size;
    const u32 start = (blockIdx.x - first_tiles[page]) * TILE + lane_id() * PIECE, stop = lesser(start + PIECE, size);
    if (start >= size) return;
    u32 crc = ~0u;
    for (u32 at = start; at < stop; ++at) {
        crc ^= headers[page].stored[at];
        for (int bit = 0; bit < 8; ++bit) crc = times_x(crc);
    }
    crc = ~crc;
    for (u32 after = size - stop, power = 1u << 23; after; after /= 2, power = multiply(power, power))
        if (after % 2) crc = multiply(crc, power);
    atomicXor(checksums + page, crc);
}
