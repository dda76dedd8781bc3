// Snappy and LZ4. Both are literals and copies of earlier output, so they share an index (index.cuh) and a copy engine.
//
//   snappy   = varint(output size) tag*
//   tag      = (length-1):6 00 literal                 lengths over 60 follow in 1 to 4 bytes
//            | offset-high:3 (length-4):3 01 offset:8
//            | (length-1):6 10 offset:16
//            | (length-1):6 11 offset:32
//   lz4      = sequence*                               the last one ends after its literal
//   sequence = literal-length:4 (copy-length-4):4 more* literal offset:16 more*       15 and 255 mean that more follows
//
// To expand, a warp owns a 64 KiB fragment of output. Most Snappy compressors restart at each, so no copy reads another
// warp's bytes. Where the index saw one that does, a single warp takes the stream's fragments in order.
// Nothing outside a stream's input and output is touched.
#include "decode/index.cuh"

constexpr u32 FRAGMENT = 64 * 1024;
constexpr u32 WINDOW = WARP * MARK_SPACING;

struct Lz77 {
    static constexpr u32 SPACING = MARK_SPACING;

    static DEVICE u32 flaws(const Stream& stream, const Element& element, u32 before) {
        if (element.broken || element.weight > stream.wanted - before) return BROKEN;
        if (element.literal == element.weight) return 0;
        const u32 copy_start = before + element.literal, last = before + element.weight - 1;
        if (element.offset - 1 >= copy_start) return BROKEN;
        return copy_start - element.offset < last / FRAGMENT * FRAGMENT ? CROSSES_FRAGMENTS : 0;
    }
};

struct Snappy : Lz77 {
    static constexpr bool PAIRS = false;

    static DEVICE u32 first(const Stream& stream) {
        Reader in{stream.data, stream.size};
        return in.varint() == stream.wanted ? in.at : stream.size;
    }
    static DEVICE u32 skip(u32 head, int) {
        const u32 tag = head & 255;
        return tag % 4 ? 0x5320 >> tag % 4 * 4 & 7 : tag < 240 ? tag / 4 + 2 : UNKNOWN;
    }
    static DEVICE Element parse(const Stream& stream, u32 at, u32 head) {
        const u32 kind = head % 4, upper = (head & 255) / 4;
        Element element{kind + 1, upper + 1, at + 1, 0, head >> 8 & 0xFFFF};
        if (kind == 1) element.weight = upper % 8 + 4, element.offset = upper / 8 << 8 | (head >> 8 & 255);
        if (kind == 0) element.size = upper + 2, element.literal = upper + 1;
        if (kind == 3 || (kind == 0 && upper >= 60)) {
            const u32 extra = kind ? 4 : upper - 59;
            const u32 number = load_within(stream.data, stream.size, at + 1) & ~0u >> (32 - 8 * extra);
            const u32 literal = kind ? 0 : lesser(number, stream.size) + 1;
            element = {1 + extra + literal, kind ? upper + 1 : literal, at + 1 + extra, literal, number};
        }
        return element.size > stream.size - at ? broken_element(stream, at) : element;
    }
};

struct Lz4 : Lz77 {
    static constexpr bool PAIRS = true;  // an element is a literal and a copy

    static DEVICE u32 first(const Stream&) { return 0; }
    static DEVICE u32 skip(u32 head, int) { return head % 16 == 15 || head / 16 % 16 == 15 ? UNKNOWN : head / 16 % 16 + 3; }
    static DEVICE u64 length(Reader& in, u64 nibble) {
        for (u32 more = nibble == 15 ? 255 : 0; more == 255;) nibble += more = in.byte();
        return nibble;
    }
    static DEVICE Element parse(const Stream& stream, u32 at, u32 head) {
        Reader in{stream.data, stream.size, at + 1};
        const u64 literal = length(in, head / 16 % 16);
        const u32 payload = in.at;
        in.skip(literal);
        u64 weight = literal;
        u32 offset = 0;
        if (in.at < in.size) {
            offset = in.byte();
            offset |= in.byte() << 8;
            weight += length(in, head % 16) + 4;
        }
        if (in.broken) return broken_element(stream, at);
        return {u32(in.at - at), u32(lesser<u64>(weight, ~0u)), payload, u32(literal), offset};
    }
};

KERNEL(INDEX_THREADS, 5) index_snappy(IndexPlan plan) { index_tile<Snappy>(plan); }
KERNEL(INDEX_THREADS) index_lz4(IndexPlan plan) { index_tile<Lz4>(plan); }

// A window is 32 rows of 32 output bytes. First each lane lists the pieces that make up one row. Then each lane takes
// a column, and loads all its bytes that come from the input or from before the window. The rest are resolved row by
// row: from the rows above, and within a row by pointer jumping.
template <class Grammar> DEVICE void expand(const Stream& stream, u8* out, u32 begin, u32 end) {
    constexpr int KNOWN = 1 << 30;           // a cell is a byte with this flag, or else a position in the window
    __shared__ int pieces[WARP][WARP + 1];   // [nth][row]: a copy's offset, or ~(32 + where column 0's literal would be)
    __shared__ __align__(16) u32 starts[WARP];  // the columns at which a row's pieces start
    __shared__ u8 window[WINDOW];
    const int lane = lane_id();
    Element element;
    u32 parsed_at = NOWHERE;  // LZ4 lengths can be long to parse, and one element can fill many windows
    Mark mark{};
    if (begin + lane * MARK_SPACING < end) mark = stream.marks[begin / MARK_SPACING + lane];

    for (u32 base = begin; base < end; base += WINDOW) {
        const u32 row = base + lane * MARK_SPACING, row_end = lesser(row + MARK_SPACING, end);
        u32 at = mark.at, position = row < end ? mark.value : end, columns = 0;
        if (row + WINDOW < end) mark = stream.marks[(row + WINDOW) / MARK_SPACING];
        for (int* piece = &pieces[0][lane]; position < row_end; at += element.size, position += element.weight) {
            if (!Grammar::PAIRS || at != parsed_at) element = Grammar::parse(stream, at, load_within(stream.data, stream.size, at));
            parsed_at = at;
            if (Grammar::PAIRS && !element.weight) continue;
            const u32 copy_start = position + element.literal;
            const bool literal = element.literal && copy_start > row;
            columns |= 1u << (greater(position, row) - row);
            *piece = literal ? ~(WARP + element.payload + row - position) : element.offset;
            piece += WARP + 1;
            if (Grammar::PAIRS && literal && copy_start < row_end) {
                columns |= 1u << (copy_start - row);
                *piece = element.offset;
                piece += WARP + 1;
            }
        }
        starts[lane] = columns;
        __syncwarp();

        const int left = end - base - lane;
        const u8* literals = stream.data + lane - WARP;
        u8* const target = out + base;
        int cells[WARP];
#pragma unroll
        for (int r = 0; r < WARP; ++r) {
            cells[r] = KNOWN;
            if (r * WARP >= left) continue;
            const int piece = pieces[__popc(starts[r] << (WARP - 1 - lane)) - 1][r], source = r * WARP + lane - piece;
            const u8* address = piece < 0 ? literals + ~piece : target + source;
            cells[r] = piece < 0 || source < 0 ? KNOWN | *address : source;
        }
#pragma unroll
        for (int r = 0; r < WARP; ++r) {
            int cell = cells[r];
            if (cell < r * WARP) cell = KNOWN | window[cell];
            while (__any_sync(ALL_LANES, cell < KNOWN)) {
                const int other = __shfl_sync(ALL_LANES, cell, cell % WARP);
                if (cell < KNOWN) cell = other;
            }
            window[r * WARP + lane] = cell;
            if (r * WARP < left) target[r * WARP + lane] = cell;
            __syncwarp();
        }
    }
}

template <class Grammar> DEVICE void expand_fragment(const Stream* streams, u8* const* outputs, u32* flaws, Work fragments) {
    const u32 number = find_owner(fragments, blockIdx.x), begin = (blockIdx.x - fragments.starts[number]) * FRAGMENT;
    const Stream stream = streams[number];
    const u32 flaw = flaws[number];
    if (stream.found != stream.wanted && lane_id() == 0) atomicOr(flaws + number, BROKEN);
    if (stream.found != stream.wanted || flaw & BROKEN || (flaw && begin)) return;
    expand<Grammar>(stream, outputs[number], begin, flaw ? stream.wanted : lesser(begin + FRAGMENT, stream.wanted));
}

KERNEL(WARP, 32) expand_snappy(const Stream* streams, u8* const* outputs, u32* flaws, Work fragments) {
    expand_fragment<Snappy>(streams, outputs, flaws, fragments);
}
KERNEL(WARP) expand_lz4(const Stream* streams, u8* const* outputs, u32* flaws, Work fragments) {
    expand_fragment<Lz4>(streams, outputs, flaws, fragments);
}
