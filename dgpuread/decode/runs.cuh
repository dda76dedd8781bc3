// The RLE and bit-packed hybrid, which holds levels, dictionary indices and booleans of some `width` in bits:
//
//   stream = run*
//   run    = varint(count << 1) value                 in whole bytes
//          | varint(groups << 1 | 1) packed-values    8 to a group, lowest bit first; the last run may be cut short
#include "decode/index.cuh"

struct Runs {
    static constexpr u32 SPACING = MARK_SPACING;

    static DEVICE u32 first(const Stream&) { return 0; }
    static DEVICE u32 flaws(const Stream&, const Element&, u32) { return 0; }
    static DEVICE u32 skip(u32 word, u32 next, int i, int width) {
        const u32 head = __funnelshift_r(word, next, 8 * i), second = head >> 8 & 255;
        const u32 size = 1 + (head % 2 ? (head & 255) / 2 * width : (width + 7) / 8);
        if ((head & 129) == 128 && second - 1 < 127) return size + 1;  // a repeat of 64 to 8,191
        return (head & 255) - 2 < 126 && size <= LONGEST_SKIP ? size : UNKNOWN;
    }
    static DEVICE Element parse(const Stream& stream, u32 at, u32 head) {
        u32 payload = at + 1, count = (head & 127) / 2;
        if (head & 128) {
            Reader in{stream.data, stream.size, at};
            count = lesser<u64>(in.varint() / 2, NOWHERE);
            if (in.broken) count = 0;
            payload = in.at;
        }
        const u32 room = stream.size - payload, width = stream.width;
        if (head % 2 == 0) {
            const u32 bytes = (width + 7) / 8;
            return count && bytes <= room ? Element{payload + bytes - at, count, payload, 0} : broken_element(stream, at);
        }
        u64 bytes = u64(count) * width, values = 8ull * count;
        if (bytes > room) bytes = room, values = 8ull * room / width;
        const u32 weight = lesser<u64>(values, NOWHERE);
        return count ? Element{payload + u32(bytes) - at, weight, payload, weight} : broken_element(stream, at);
    }
};

// Reads the small integers of a stream at rising positions below its `found`.
struct IntegerCursor {
    const Stream stream;
    u32 run_start = 0, run_end = 0, next_run = 0, payload = 0, step = 0;

    DEVICE u32 at(u32 index) {
        if (stream.form != RUNS) {
            if (stream.form == CONSTANT) return stream.width;
            if (stream.form == BITS_UP) return load_bits(stream.data, index) & 1;
            const u64 bit = u64(index) * stream.width;
            return __byte_perm(load32(stream.data + bit / 8), 0, 0x0123) << bit % 8 >> (32 - stream.width);
        }
        if (index >= run_end) {
            if (!run_end) {
                const Mark mark = stream.marks[index / MARK_SPACING];
                next_run = mark.at, run_end = mark.value;
            }
            do {
                const Element run = Runs::parse(stream, next_run, stream.data[next_run]);
                run_start = run_end, run_end += run.weight, next_run += run.size;
                payload = run.payload, step = run.literal ? stream.width : 0;
            } while (index >= run_end);
        }
        return load_bits(stream.data + payload, u64(index - run_start) * step) & ~0u >> (32 - stream.width);
    }
};
