// Writes strings to the final column in two launches: one measures each strip, and one writes offsets and bytes.
//
// A warp owns a strip (strips.cuh). Where strings are long, several warps share a strip: the first writes its offsets,
// and each a part of its bytes. A lane builds whole aligned words of output, and writes single bytes only at a
// strip's two ends, where the rest of the word is another warp's.
#include "decode/strips.cuh"

constexpr int PART_BYTES = 32 * 1024;

DEVICE const u8* find_strings(const Batch& batch, const Strip& strip, Mark (&strings)[STRIP_ITEMS]) {
    u32 indices[STRIP_ITEMS];
    const Stream& values = strip.locate(batch, indices).values;
    const uint2* marks = reinterpret_cast<const uint2*>(values.marks);
#pragma unroll
    for (int item = 0; item < STRIP_ITEMS; ++item) {
        const uint2 mark = indices[item] == ABSENT ? uint2{0, 0} : marks[indices[item]];
        strings[item] = {mark.x, mark.y};
    }
    return values.data;
}

KERNEL(STRIP_THREADS) measure_strings(Batch batch, u32 strips) {
    if (warp_item() >= strips) return;
    Mark strings[STRIP_ITEMS];
    find_strings(batch, Strip(batch, warp_item()), strings);
    u64 bytes = 0;
#pragma unroll
    for (int item = 0; item < STRIP_ITEMS; ++item) bytes += strings[item].value;
    bytes = warp_sum(bytes);
    if (lane_id() == 0) batch.starts[warp_item()] = bytes;
}

// `Offset` counts bytes within a strip, for which 32 bits nearly always do.
template <class Offset>
DEVICE void write_strip(const Strip& strip, const Mark (&strings)[STRIP_ITEMS], const u8* source, const Share& place,
                        i64 before, u32 parts, Offset* starts, u32* sources) {
    const u32 part = blockIdx.y;
    i64* offsets = reinterpret_cast<i64*>(strip.leaf.data) + strip.slot(0) + 1;
    if (!part && !strip.slot(0) && strip.owns(0)) offsets[-1] = 0;
    Offset total = 0;
#pragma unroll
    for (int item = 0; item < STRIP_ITEMS; ++item) {
        const Offset end = total + warp_inclusive_sum(Offset(strings[item].value)), start = end - strings[item].value;
        starts[item * WARP + lane_id()] = start;
        sources[item * WARP + lane_id()] = strings[item].at - u32(start);
        if (!part && strip.owns(item)) offsets[item * WARP] = place.offset + before + end;
        total = __shfl_sync(ALL_LANES, end, WARP - 1);
    }
    if (lane_id() == 0) starts[STRIP] = total;
    __syncwarp();

    u8* out = place.bytes + before;
    const int skew = u64(out) % 8;
    const Offset words = total ? (total + skew + 7) / 8 : 0, share = parts == 1 ? words : (words + parts - 1) / parts;
    const Offset last = lesser<Offset>(words, share * (part + 1));
    for (Offset word = share * part + lane_id(); word < last; word += WARP) {
        const Offset origin = 8 * word - skew, from = greater<Offset>(origin, 0), to = lesser<Offset>(origin + 8, total);
        int string = 0;
#pragma unroll
        for (int step = STRIP / 2; step; step /= 2)
            if (starts[string + step] <= from) string += step;
        u64 bytes = 0;
        for (Offset at = from; at < to; ++string) {
            const Offset end = starts[string + 1];
            if (end == at) continue;
            const int shift = 8 * int(at - origin);
            bytes = (bytes & ~(~0ull << shift)) | load64(source + (sources[string] + u32(at))) << shift;
            at = end;
        }
        if (to - from == 8) *reinterpret_cast<u64*>(out + from) = bytes;
        else for (Offset at = from; at < to; ++at) out[at] = bytes >> 8 * (at - origin);
    }
}

// The grid's height is the most warps that may share a strip.
KERNEL(STRIP_THREADS) write_strings(Batch batch, u32 strips) {
    __shared__ i64 starts[STRIP_WARPS][STRIP + 1];
    __shared__ u32 sources[STRIP_WARPS][STRIP];
    const u32 item = warp_item();
    if (item >= strips) return;
    const Strip strip(batch, item);
    const Share place = batch.shares[strip.page.leaf];
    const i64 before = batch.starts[item], bytes = (item + 1 < place.end_strip ? batch.starts[item + 1] : place.size) - before;
    const u32 parts = lesser<i64>(gridDim.y, bytes / PART_BYTES + 1);
    if (blockIdx.y >= parts) return;
    Mark strings[STRIP_ITEMS];
    const u8* source = find_strings(batch, strip, strings);
    if (bytes < 1 << 30) write_strip(strip, strings, source, place, before, parts, reinterpret_cast<int*>(starts[warp_id()]), sources[warp_id()]);
    else write_strip(strip, strings, source, place, before, parts, starts[warp_id()], sources[warp_id()]);
}
