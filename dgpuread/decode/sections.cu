// Splits each decompressed page into its three streams, and indexes those that cannot be read at random.
//
//   V1 body = repetition-levels? definition-levels? values     RLE levels each follow a 32-bit length
//   V2 page = repetition-levels definition-levels body         the header has the lengths
//   values  = width:8 runs (dictionary indices) | length:32 runs (RLE booleans) | (length:32 bytes)* (PLAIN strings) | ...
//
// In `find_sections` a thread owns a Page and the padding behind its body. For the others, see index.cuh.
#include "decode/runs.cuh"

constexpr int THREADS = 64;

struct PlainStrings {
    static constexpr u32 SPACING = 1;

    static DEVICE u32 first(const Stream&) { return 0; }
    static DEVICE u32 flaws(const Stream&, const Element&, u32) { return 0; }
    static DEVICE u32 skip(u32 word, u32 next, int i, int) {
        const u32 length = __funnelshift_r(word, next, 8 * i);
        return length <= LONGEST_SKIP - 4 ? length + 4 : UNKNOWN;
    }
    static DEVICE Element parse(const Stream&, u32 at, u32 head) { return {lesser(head, NOWHERE) + 4, 1, at + 4}; }
};

KERNEL(INDEX_THREADS, 6) index_runs(IndexPlan plan) { index_tile<Runs>(plan); }
KERNEL(INDEX_THREADS, 6) index_strings(IndexPlan plan) { index_tile<PlainStrings>(plan); }

DEVICE Stream constant_stream(u32 count, u8 value) { return {nullptr, nullptr, 0, count, count, CONSTANT, value}; }

// Takes `size` bytes of runs. Most often one run covers a page's levels, and then they need no index.
DEVICE Stream take_runs(Reader& in, u64 size, u32 count, int width) {
    Stream stream{in.data + in.at, nullptr, u32(size), count, 0, RUNS, u8(width)};
    in.skip(size);
    if (in.broken || !width) return constant_stream(count, 0);
    if (!size || width > 8) return stream;
    const Element run = Runs::parse(stream, 0, stream.data[0]);
    return run.weight && !run.literal && run.weight >= count ? constant_stream(count, stream.data[run.payload]) : stream;
}

DEVICE u32 take_length(Reader& in) {
    const u32 length = load32(in.data + in.at);
    in.skip(4);
    return length;
}

DEVICE int level_width(u32 max_level) { return 32 - __clz(max_level); }

DEVICE Stream take_v1_levels(Reader& in, Encoding encoding, u32 count, u32 max_level) {
    const int width = level_width(max_level);
    if (!width) return constant_stream(count, 0);
    if (encoding == RLE) return take_runs(in, take_length(in), count, width);
    const Stream stream{in.data + in.at, nullptr, 0, count, count, BITS_DOWN, u8(width)};
    in.skip((u64(count) * width + 7) / 8);
    in.broken |= encoding != BIT_PACKED;
    return stream;
}

// Whether the encoding is one that this physical type can have.
DEVICE bool take_values(Reader& in, Encoding encoding, const Leaf& leaf, u32 count, Stream& values) {
    const u32 size = in.size - in.at;
    const Physical type = leaf.physical;
    values = {in.data + in.at, nullptr, size, count, 0, FIXED};
    if (!size && (encoding != PLAIN || !leaf.stored_width)) return true;  // a page of nulls needs no values
    switch (encoding) {
    case PLAIN:
        values.form = type == BOOLEAN ? BITS_UP : type == BYTE_ARRAY ? SPANS : FIXED;
        if (type == BYTE_ARRAY) values.wanted = lesser(count, size / 4);
        else values.found = lesser<u64>(count, type == BOOLEAN ? 8ull * size : size / greater(leaf.stored_width, 1u));
        return true;
    case PLAIN_DICTIONARY:
    case RLE_DICTIONARY: {
        const u32 width = in.byte();
        values = take_runs(in, size - 1, count, width);
        return width <= 32;
    }
    case RLE:
        values = take_runs(in, take_length(in), count, 1);
        return type == BOOLEAN;
    case BYTE_STREAM_SPLIT:
        if (!leaf.stored_width || size % leaf.stored_width) return false;
        values.form = SPLIT, values.found = size / leaf.stored_width;
        return type != INT96;
    case DELTA_BINARY_PACKED:
        values.form = DELTAS;
        return type == INT32 || type == INT64;
    case DELTA_LENGTH_BYTE_ARRAY:
        values.form = DELTA_LENGTHS;
        return type == BYTE_ARRAY;
    case DELTA_BYTE_ARRAY:
        values.form = DELTA_PREFIXES;
        return type == BYTE_ARRAY || type == FIXED_LEN_BYTE_ARRAY;
    default:
        return false;
    }
}

KERNEL(THREADS) find_sections(const Header* headers, u32 count, const Leaf* leaves, Page* pages, u64* faults) {
    if (global_thread() >= count) return;
    const Header header = headers[global_thread()];
    const Leaf leaf = leaves[header.leaf];
    Page& page = pages[global_thread()];
    if (header.codec != UNCOMPRESSED)
        for (int i = 0; i < PADDING; ++i) header.body[header.body_size + i] = 0;
    page.count = header.count, page.chunk = header.chunk, page.leaf = header.leaf;
    page.is_dictionary = header.type == DICTIONARY_PAGE;

    Reader in{header.body, header.body_size};
    if (header.type == DATA_PAGE) {
        page.repetition = take_v1_levels(in, header.repetition_encoding, header.count, leaf.max_repetition);
        page.definition = take_v1_levels(in, header.definition_encoding, header.count, leaf.max_definition);
    } else if (header.type == DATA_PAGE_V2) {
        Reader levels{header.stored, header.stored_size - header.packed_size};
        page.repetition = take_runs(levels, header.repetition_size, header.count, level_width(leaf.max_repetition));
        page.definition = take_runs(levels, levels.size - levels.at, header.count, level_width(leaf.max_definition));
    }
    if (in.broken) return report(faults, header.chunk, BAD_LEVELS);
    page.has_nulls = !page.is_dictionary && (page.definition.form != CONSTANT || page.definition.width != leaf.max_definition);

    const Encoding encoding = page.is_dictionary && header.encoding == PLAIN_DICTIONARY ? PLAIN : header.encoding;
    const bool indexes = encoding == PLAIN_DICTIONARY || encoding == RLE_DICTIONARY;
    page.dictionary = indexes ? header.dictionary : -1;
    if (!take_values(in, encoding, leaf, header.count, page.values)) return report(faults, header.chunk, BAD_ENCODING);
    if (in.broken) return report(faults, header.chunk, TOO_FEW_VALUES);
    const u32 entries = page.values.form == SPANS ? page.values.wanted : page.values.found;
    if (page.is_dictionary ? encoding != PLAIN || entries < header.count : indexes && header.dictionary < 0)
        report(faults, header.chunk, BAD_DICTIONARY);
}
