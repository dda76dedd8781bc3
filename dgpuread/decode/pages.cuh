// The tables that drive decoding. A batch has a Header and then a Page for each page, and a Leaf for each column.
#include "decode/bytes.cuh"

// As parquet.thrift numbers them.
enum Physical : u8 { BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY };
enum Codec : u8 { UNCOMPRESSED, SNAPPY, GZIP, LZO, BROTLI, LZ4, ZSTD, LZ4_RAW };
enum PageType : u8 { DATA_PAGE, INDEX_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 };
enum Encoding : u8 {
    PLAIN,
    PLAIN_DICTIONARY = 2,
    RLE,
    BIT_PACKED,
    DELTA_BINARY_PACKED,
    DELTA_LENGTH_BYTE_ARRAY,
    DELTA_BYTE_ARRAY,
    RLE_DICTIONARY,
    BYTE_STREAM_SPLIT
};

// Positions in a page leave a bit free for a flag, and room to look a little past the end.
constexpr u32 MAX_PAGE_BYTES = (1u << 31) - 2048;

// faults.py has a message for each.
enum Fault : u8 {
    BAD_HEADER,
    PAGE_PAST_CHUNK,
    BAD_PAGE_SIZE,
    WRONG_VALUE_COUNT,
    WRONG_ROW_COUNT,
    BAD_CHECKSUM,
    BAD_COMPRESSION,
    BAD_ENCODING,
    BAD_DICTIONARY,
    BAD_LEVELS,
    TOO_FEW_VALUES,
    BAD_INDEX,
    BAD_DELTAS,
    BAD_VALUE,
    HUGE_PAGE,
    INT96_RANGE
};

// A batch keeps its first fault, inverted so that zero is none. Kernels report and carry on in bounds, and the host
// raises at its next wait. Later faults may only follow from the first, even in other columns.
DEVICE void report(u64* faults, u32 chunk, Fault fault) { atomicCAS(faults, 0ull, ~(u64(chunk) << 8 | fault)); }

struct Header {
    const u8* stored;  // the page as the file has it
    const u8* packed;  // the part of that which the codec covers: all but a V2 page's levels
    u64 body;          // where that part goes once decompressed, counted from the start of the batch's bodies
    i64 first_slot;    // in its leaf
    u32 stored_size;
    u32 packed_size;
    u32 body_size;
    u32 repetition_size;  // V2 only
    u32 count;            // of slots, nulls included
    u32 checksum;
    u32 chunk;
    u32 leaf;
    u32 first_strip;  // in its chunk
    int dictionary;   // the chunk's dictionary page, or -1
    PageType type;    // INDEX_PAGE for a filler
    Encoding encoding;
    Encoding repetition_encoding;
    Encoding definition_encoding;
    Codec codec;
    bool has_checksum;
    bool opens_chunk;
};

// Where a stream's element starts, and for runs and tags the output before it, for a string its length.
struct Mark {
    u32 at;
    u32 value;
};

// Runs and tags get a Mark for every so many values or bytes that they stand for.
constexpr u32 MARK_SPACING = 32;

enum Form : u8 {
    CONSTANT,  // `width` itself, every time
    RUNS,      // the RLE and bit-packed hybrid
    BITS_UP,   // plain booleans
    BITS_DOWN, // BIT_PACKED levels, which start from a byte's top bit
    FIXED,     // values of one width
    SPLIT,     // the same, byte by byte
    SPANS,     // strings, found through the marks
    DELTAS,    // this and the next two are rewritten as FIXED or SPANS before they are read
    DELTA_LENGTHS,
    DELTA_PREFIXES
};

constexpr u32 INDEX_TILE = 8 * 1024;  // bytes of a stream that one block indexes
constexpr u32 FRAGMENT = 64 * 1024;   // bytes of output that one warp expands
constexpr int STRIP = 256;            // slots that one warp decodes

DEVICE u32 parts_of(u64 size, u32 unit) { return (size + unit - 1) / unit; }

// Strips are aligned to the words of the leaf's validity bitmap, so a page's first strip may begin before it does.
DEVICE u32 strips_of(const Header& page) {
    return page.type == DICTIONARY_PAGE || !page.count ? 0 : parts_of(page.first_slot % WARP + page.count, STRIP);
}

DEVICE Form form_of(Encoding encoding, Physical type) {
    if (encoding == PLAIN) return type == BOOLEAN ? BITS_UP : type == BYTE_ARRAY ? SPANS : FIXED;
    if (encoding >= DELTA_BINARY_PACKED && encoding <= DELTA_BYTE_ARRAY) return Form(DELTAS + encoding - DELTA_BINARY_PACKED);
    return encoding == BYTE_STREAM_SPLIT ? SPLIT : RUNS;
}

// The scratch for a stream of `values`, in Marks. Unpacked deltas take the same room, and a word of padding.
DEVICE u64 marks_for(Form form, u64 values) {
    if (form == RUNS) return parts_of(values, MARK_SPACING);
    return form < SPANS ? 0 : form == DELTA_PREFIXES ? 2 * values : values + 1;
}

struct Stream {
    const u8* data;
    Mark* marks;
    u32 size;
    u32 wanted;  // the most values that can be asked of it, or for a compressed stream its exact output
    u32 found;   // how many of them it has
    Form form;
    u8 width;  // in bits
};

struct Page {
    Stream repetition;
    Stream definition;
    Stream values;
    i64 first_slot;  // in its leaf
    u32 count;
    u32 chunk;
    u32 leaf;
    int dictionary;   // the page that its values index, or -1 when they stand for themselves
    u32 first_code;   // of its values, in a leaf that is read as dictionary codes
    u32 first_strip;  // in the batch
    u32 value_count;  // slots that are not null, counted where it `has_nulls` and is read as codes
    bool opens_chunk;
    bool is_filler;
    bool is_dictionary;
    bool has_nulls;  // or may have
};

// The repetition level of a filler, whose slots stand for the pages of a repeated leaf that were left out.
constexpr u8 LEFT_OUT = 255;

enum Conversion : u8 { LITTLE_ENDIAN_INTEGER, BIG_ENDIAN_INTEGER, SAME_BYTES, JULIAN_TIME, CODES, STRINGS, NOTHING };

// A leaf has a slot for each level entry. Under a list, nesting.cu later removes the slots of empty and null lists.
struct Leaf {
    u8* data;  // values, or the offsets of strings
    u32* validity;
    u8* definitions;  // kept for nested leaves only
    u8* repetitions;
    i64 ticks_per_day;  // of an INT96 column's unit
    u32 stored_width;
    u32 width;
    Physical physical;
    Conversion conversion;
    u8 max_definition;
    u8 max_repetition;
    bool always_compressed;  // whatever its V2 pages say
};

// A leaf's part of a batch. Its strips are consecutive.
struct Share {
    i64 end_slot;
    u64 size;  // of its strings, and then of the largest strip of them
    u64 largest;
    u8* bytes;   // the host's answer: where those strings go,
    i64 offset;  // and the offset of the first
    u32 first_strip_inverted;
    u32 end_strip;
};

struct Batch {
    const Leaf* leaves;
    Share* shares;
    u64* faults;
    Page* pages;
    u32* owners;   // each strip's page. The strips of strings come first
    u32* present;  // for each strip of a page with nulls, a bit for each slot that has a value
    i64* ranks;    // and how many values the leaf's strips before it have
    i64* starts;   // for each strip of strings, the size of the leaf's strips before it
};
