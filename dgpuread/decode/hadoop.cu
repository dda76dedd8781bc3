// The deprecated LZ4 codec. Hadoop frames its blocks, and some writers left a bare block under the same name:
//
//   page = (output-size:32 (block-size:32 block)+)*        big-endian
//
// Like other readers we take one block to a frame, and a page whose frames do not add up as a bare block.
// One thread owns a page and that page's blocks. It runs twice: to count them, and to describe them.
#include "decode/pages.cuh"

DEVICE u32 load_big_endian(const u8* bytes) { return __byte_perm(load32(bytes), 0, 0x0123); }

DEVICE u32 walk_frames(const Header& page, Header* blocks) {
    u32 count = 0, at = 0, produced = 0;
    while (page.packed_size - at >= 8) {
        Header block = page;
        block.body_size = load_big_endian(page.packed + at);
        block.packed_size = load_big_endian(page.packed + at + 4);
        at += 8;
        if (block.packed_size > page.packed_size - at || block.body_size > page.body_size - produced) return 0;
        block.packed += at, block.body += produced;
        at += block.packed_size, produced += block.body_size;
        if (blocks && block.body_size) blocks[count] = block;
        count += block.body_size != 0;
    }
    return at == page.packed_size && produced == page.body_size ? count : 0;
}

KERNEL(1) split_frames(const Header* pages, u32* counts, const i64* starts, Header* blocks) {
    const Header page = pages[blockIdx.x];
    const u32 frames = walk_frames(page, nullptr);
    if (!blocks) counts[blockIdx.x] = greater(frames, 1u);
    else if (frames) walk_frames(page, blocks + starts[blockIdx.x]);
    else blocks[starts[blockIdx.x]] = page;
}
