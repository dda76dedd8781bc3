// Compresses packed bytes by leaving out their constant planes, and restores them. compressed.py describes the format.
// A warp owns a sheet. A lane owns 16 consecutive words of it, and so 16 consecutive bytes of each of its planes.
#include "table/packed.cuh"

constexpr int THREADS = 256;
constexpr int PLANES = 8;  // the bytes of a word
constexpr int LANE_WORDS = 16;
constexpr int PLANE_BYTES = WARP * LANE_WORDS;
constexpr int SHEET_BYTES = PLANES * PLANE_BYTES;
constexpr int HEADER_BYTES = 16;

// Where this lane's words start within its sheet, in bytes.
DEVICE int lane_start() { return lane_id() * LANE_WORDS * PLANES; }

// Loads this lane's words of a sheet of the packed bytes.
DEVICE void load_words(const Buffers& buffers, i64 sheet, u64* words) {
    const i64 at = sheet * SHEET_BYTES + lane_start();
    i64 buffer = last_not_above(buffers.starts, buffers.count, at);
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i += 2) {
        const uint4 vector = load_packed(buffers, buffer, at + PLANES * i);
        words[i] = vector.x | u64(vector.y) << 32;
        words[i + 1] = vector.z | u64(vector.w) << 32;
    }
}

// A bit for each plane of the warp's sheet whose bytes are not all equal. Every lane must call it.
DEVICE u32 varying_planes(const u64* words) {
    const u64 first = __shfl_sync(ALL_LANES, words[0], 0);
    u64 differences = 0;
#pragma unroll
    for (int i = 0; i < LANE_WORDS; ++i) differences |= words[i] ^ first;
    u32 varying = 0;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) varying |= u32(u8(differences >> 8 * plane) != 0) << plane;
    for (int step = WARP / 2; step; step /= 2) {
        const u32 other = __shfl_xor_sync(ALL_LANES, varying, step);
        varying |= other;
    }
    return varying;
}

// Writes the compressed size of each sheet.
KERNEL(THREADS) measure_sheets(Buffers buffers, i64 sheets, i64* sizes) {
    const i64 sheet = global_thread() / WARP;
    if (sheet >= sheets) return;
    u64 words[LANE_WORDS];
    load_words(buffers, sheet, words);
    const u32 varying = varying_planes(words);
    if (!lane_id()) sizes[sheet] = HEADER_BYTES + __popc(varying) * PLANE_BYTES;
}

// Writes the sheets from `first` to `stop` into `window`. `offsets` is the prefix sum of the sizes of all the sheets.
KERNEL(THREADS) compress_sheets(Buffers buffers, i64 first, i64 stop, const i64* offsets, u8* window) {
    const i64 sheet = first + global_thread() / WARP;
    if (sheet >= stop) return;
    u64 words[LANE_WORDS];
    load_words(buffers, sheet, words);
    const u32 varying = varying_planes(words);
    uint4* header = reinterpret_cast<uint4*>(window + (offsets[sheet] - offsets[first]));
    if (!lane_id()) *header = make_uint4(u32(words[0]), u32(words[0] >> 32), varying, 0);
    uint4* next = header + 1 + lane_id();
    for (int plane = 0; plane < PLANES; ++plane) {
        if (!(varying >> plane & 1)) continue;
        u32 bytes[4] = {};
#pragma unroll
        for (int i = 0; i < LANE_WORDS; ++i) bytes[i / 4] |= u32(u8(words[i] >> 8 * plane)) << 8 * (i % 4);
        *next = make_uint4(bytes[0], bytes[1], bytes[2], bytes[3]);
        next += WARP;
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

// Each of the `sheets` lies at its offset from `compressed`.
KERNEL(THREADS) decompress_sheets(const u8* compressed, i64 sheets, const i64* offsets, Excerpts excerpts, u8* out) {
    const i64 sheet = global_thread() / WARP;
    if (sheet >= sheets) return;
    const uint4* next = reinterpret_cast<const uint4*>(compressed + offsets[sheet]);
    const uint4 header = *next;
    next += 1 + lane_id();
    const u64 first = header.x | u64(header.y) << 32;
    u64 words[LANE_WORDS] = {};
    for (int plane = 0; plane < PLANES; ++plane) {
        const u32 repeated = u8(first >> 8 * plane) * 0x01010101u;
        uint4 vector = make_uint4(repeated, repeated, repeated, repeated);
        if (header.z >> plane & 1) {
            vector = *next;
            next += WARP;
        }
        const u32 bytes[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < LANE_WORDS; ++i) words[i] |= u64(u8(bytes[i / 4] >> 8 * (i % 4))) << 8 * plane;
    }
    const i64 excerpt = last_not_above(excerpts.first_sheets, excerpts.count, sheet);
    const i64 begin = excerpts.targets[excerpt], end = excerpts.targets[excerpt + 1];
    const i64 start = begin - excerpts.skips[excerpt] + (sheet - excerpts.first_sheets[excerpt]) * SHEET_BYTES;
#pragma unroll
    for (int i = 0; i < LANE_WORDS; i += 2) {
        const i64 at = start + lane_start() + PLANES * i;
        const uint4 vector = make_uint4(u32(words[i]), u32(words[i] >> 32), u32(words[i + 1]), u32(words[i + 1] >> 32));
        if (begin <= at && at < end) *reinterpret_cast<uint4*>(out + at) = vector;
    }
}
