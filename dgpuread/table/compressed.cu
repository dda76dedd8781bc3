// Compresses packed bytes by leaving out their constant planes, and restores them. compressed.py describes the format.
// A warp owns a sheet. A lane owns 8 consecutive words of it, and so one byte of each of its planes.
#include "table/packed.cuh"

constexpr int THREADS = 256;
constexpr int WORD_BYTES = 16;
constexpr int LANE_WORDS = 8;
constexpr int LANE_HALVES = 2 * LANE_WORDS;  // A word is held as two halves of 8 bytes.
constexpr int PLANE_BYTES = WARP;
constexpr int SHEET_BYTES = WARP * LANE_WORDS * WORD_BYTES;

struct SheetHeader {
    u64 first[2];    // the first word
    u64 varying[2];  // a bit for each plane that is stored
    u64 start;       // what the differences are added to
    u64 has_differences;
};

// Where this lane's words start within its sheet, in bytes.
DEVICE int lane_start() { return lane_id() * LANE_WORDS * WORD_BYTES; }

// Takes the bytes of `bits` as the rows of an 8 by 8 matrix, and transposes it. Doing so twice changes nothing.
DEVICE u64 transposed(u64 bits) {
    u64 swapped = (bits ^ bits >> 7) & 0x00AA00AA00AA00AAull;
    bits ^= swapped | swapped << 7;
    swapped = (bits ^ bits >> 14) & 0x0000CCCC0000CCCCull;
    bits ^= swapped | swapped << 14;
    swapped = (bits ^ bits >> 28) & 0x00000000F0F0F0F0ull;
    return bits ^ (swapped | swapped << 28);
}

// Every lane must call the next two functions.
DEVICE SheetHeader header_of(const u64* halves) {
    SheetHeader header = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u64 first = __shfl_sync(ALL_LANES, halves[half], 0);
        u64 varying = 0;
#pragma unroll
        for (int i = half; i < LANE_HALVES; i += 2) varying |= halves[i] ^ first;
        for (int step = WARP / 2; step; step /= 2) {
            const u64 other = __shfl_xor_sync(ALL_LANES, varying, step);
            varying |= other;
        }
        header.first[half] = first, header.varying[half] = varying;
    }
    return header;
}

DEVICE int stored_planes(const SheetHeader& header) { return __popcll(header.varying[0]) + __popcll(header.varying[1]); }

// Loads this lane's part of a sheet of the packed bytes, as differences if fewer of their planes vary.
DEVICE SheetHeader load_sheet(const Buffers& buffers, i64 sheet, u64* halves) {
    const i64 at = sheet * SHEET_BYTES + lane_start();
    i64 buffer = last_not_above(buffers.starts, buffers.count, at);
#pragma unroll
    for (int word = 0; word < LANE_WORDS; ++word) {
        const uint4 vector = load_packed(buffers, buffer, at + WORD_BYTES * word);
        halves[2 * word] = vector.x | u64(vector.y) << 32;
        halves[2 * word + 1] = vector.z | u64(vector.w) << 32;
    }
    const u64 below = __shfl_up_sync(ALL_LANES, halves[LANE_HALVES - 1], 1);
    const u64 start = lane_id() ? below : 2 * halves[0] - halves[1];  // The first difference then equals the second.
    u64 differences[LANE_HALVES];
#pragma unroll
    for (int i = 0; i < LANE_HALVES; ++i) differences[i] = halves[i] - (i ? halves[i - 1] : start);
    const SheetHeader plain = header_of(halves);
    SheetHeader header = header_of(differences);
    if (stored_planes(plain) <= stored_planes(header)) return plain;
#pragma unroll
    for (int i = 0; i < LANE_HALVES; ++i) halves[i] = differences[i];
    header.start = start, header.has_differences = true;  // Only the first lane's header is stored.
    return header;
}

// Writes the compressed size of each sheet.
KERNEL(THREADS) measure_sheets(Buffers buffers, i64 sheets, i64* sizes) {
    const i64 sheet = global_thread() / WARP;
    if (sheet >= sheets) return;
    u64 halves[LANE_HALVES];
    const SheetHeader header = load_sheet(buffers, sheet, halves);
    if (!lane_id()) sizes[sheet] = sizeof(SheetHeader) + stored_planes(header) * PLANE_BYTES;
}

// Writes the sheets from `first` to `stop` into `window`. `offsets` is the prefix sum of the sizes of all the sheets.
KERNEL(THREADS) compress_sheets(Buffers buffers, i64 first, i64 stop, const i64* offsets, u8* window) {
    const i64 sheet = first + global_thread() / WARP;
    if (sheet >= stop) return;
    u64 halves[LANE_HALVES];
    const SheetHeader header = load_sheet(buffers, sheet, halves);
    u8* out = window + (offsets[sheet] - offsets[first]);
    if (!lane_id()) *reinterpret_cast<SheetHeader*>(out) = header;
    out += sizeof(SheetHeader) + lane_id();
#pragma unroll
    for (int byte = 0; byte < WORD_BYTES; ++byte) {
        const int half = byte / 8, shift = 8 * (byte % 8);
        u64 bytes = 0;  // this byte of each of the lane's words
#pragma unroll
        for (int word = 0; word < LANE_WORDS; ++word)
            bytes |= u64(u8((halves[2 * word + half] ^ header.first[half]) >> shift)) << 8 * word;
        const u64 planes = transposed(bytes);
        for (u32 rest = u8(header.varying[half] >> shift); rest; rest &= rest - 1, out += PLANE_BYTES)
            *out = u8(planes >> 8 * (__ffs(rest) - 1));
    }
}

// Excerpt i has the sheets from first_sheets[i] on. Of their bytes it wants those from skips[i] on, which go to `out`
// from targets[i] to targets[i + 1]. The skips and the targets are multiples of 16.
struct Excerpts {
    const i64* first_sheets;
    const i64* skips;
    const i64* targets;
    i64 count;
};

// Restores this lane's part of a compressed sheet. Every lane must call it.
DEVICE void restore_sheet(const u8* sheet, u64* halves) {
    const SheetHeader header = *reinterpret_cast<const SheetHeader*>(sheet);
    const u8* next = sheet + sizeof(SheetHeader) + lane_id();
#pragma unroll
    for (int i = 0; i < LANE_HALVES; ++i) halves[i] = header.first[i % 2];
#pragma unroll
    for (int byte = 0; byte < WORD_BYTES; ++byte) {
        const int half = byte / 8, shift = 8 * (byte % 8);
        u64 planes = 0;
        for (u32 rest = u8(header.varying[half] >> shift); rest; rest &= rest - 1, next += PLANE_BYTES)
            planes |= u64(*next) << 8 * (__ffs(rest) - 1);
        const u64 bytes = transposed(planes);
#pragma unroll
        for (int word = 0; word < LANE_WORDS; ++word) halves[2 * word + half] ^= u64(u8(bytes >> 8 * word)) << shift;
    }
    if (!header.has_differences) return;
#pragma unroll
    for (int i = 1; i < LANE_HALVES; ++i) halves[i] += halves[i - 1];
    const u64 total = halves[LANE_HALVES - 1], before = header.start + warp_inclusive_sum(total) - total;
#pragma unroll
    for (int i = 0; i < LANE_HALVES; ++i) halves[i] += before;
}

// Each of the `sheets` lies at its offset from `compressed`.
KERNEL(THREADS) decompress_sheets(const u8* compressed, i64 sheets, const i64* offsets, Excerpts excerpts, u8* out) {
    const i64 sheet = global_thread() / WARP;
    if (sheet >= sheets) return;
    u64 halves[LANE_HALVES];
    restore_sheet(compressed + offsets[sheet], halves);
    const i64 excerpt = last_not_above(excerpts.first_sheets, excerpts.count, sheet);
    const i64 begin = excerpts.targets[excerpt], end = excerpts.targets[excerpt + 1];
    const i64 start = begin - excerpts.skips[excerpt] + (sheet - excerpts.first_sheets[excerpt]) * SHEET_BYTES;
#pragma unroll
    for (int word = 0; word < LANE_WORDS; ++word) {
        const i64 at = start + lane_start() + WORD_BYTES * word;
        const u64 low = halves[2 * word], high = halves[2 * word + 1];
        const uint4 vector = make_uint4(u32(low), u32(low >> 32), u32(high), u32(high >> 32));
        if (begin <= at && at < end) *reinterpret_cast<uint4*>(out + at) = vector;
    }
}
