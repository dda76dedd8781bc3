// The unit of work for levels and values is a strip: 256 slots of one page, owned by one warp, 8 to a lane.
#include "decode/runs.cuh"

constexpr int STRIP_THREADS = STRIP_WARPS * WARP;

DEVICE u32 warp_item() { return blockIdx.x * STRIP_WARPS + warp_id(); }

struct Strip {
    const Page& page;
    const Leaf& leaf;
    u32 number;  // within the page
    u32 first;   // this lane's first slot, counted from the page's. It wraps when it lies before that
    u32 count;
    i64 first_in_leaf;

    DEVICE Strip(const Batch& batch, u32 in_batch)
        : page(batch.pages[batch.owners[in_batch]]), leaf(batch.leaves[page.leaf]), number(in_batch - page.first_strip),
          first(number * STRIP + lane_id() - u32(page.first_slot % WARP)), count(page.count),
          first_in_leaf(page.first_slot / WARP * WARP + i64(number) * STRIP + lane_id()) {}

    DEVICE u32 in_page(int item) const { return first + item * WARP; }
    DEVICE bool owns(int item) const { return in_page(item) < count; }
    DEVICE i64 slot(int item) const { return first_in_leaf + item * WARP; }

    // The strip's slots, counted from the page's first.
    DEVICE u32 begin() const { return number ? first - lane_id() : 0; }
    DEVICE u32 end() const { return lesser(first - lane_id() + STRIP, count); }

    // For each of this lane's slots, which value of the returned page it holds, or ABSENT; for booleans the value
    // itself. The whole warp calls it.
    DEVICE const Page& locate(const Batch& batch, u32 (&indices)[STRIP_ITEMS]) const {
        u32 from = begin(), to = end();
        if (page.has_nulls) {
            const u32 strip = page.first_strip + number;
            const uint4* words = reinterpret_cast<const uint4*>(batch.present + i64(strip) * STRIP_ITEMS);
            const uint4 low = words[0], high = words[1];
            const u32 present[STRIP_ITEMS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            from = to = batch.ranks[strip] - batch.ranks[page.first_strip];
#pragma unroll
            for (int item = 0; item < STRIP_ITEMS; ++item) {
                indices[item] = present[item] >> lane_id() & 1 ? to + __popc(present[item] & lanes_below()) : ABSENT;
                to += __popc(present[item]);
            }
        } else {
#pragma unroll
            for (int item = 0; item < STRIP_ITEMS; ++item) indices[item] = owns(item) ? in_page(item) : ABSENT;
        }
        const Stream values = page.values;
        if (to > values.found) return refuse(batch, indices, TOO_FEW_VALUES);
        if (page.dictionary < 0 && leaf.physical != BOOLEAN) return page;

        u32 numbers[STRIP_ITEMS], highest = 0;  // plus one, which makes ABSENT the lowest
        read_integers(values, from, to, indices, numbers);
#pragma unroll
        for (int item = 0; item < STRIP_ITEMS; ++item) {
            if (indices[item] != ABSENT) indices[item] = lesser(numbers[item], ABSENT - 1);
            highest = greater(highest, indices[item] + 1);
        }
        if (page.dictionary < 0) return page;
        const Page& dictionary = batch.pages[page.dictionary];
        if (highest > dictionary.values.found) refuse(batch, indices, BAD_INDEX);
        return dictionary;
    }

    DEVICE const Page& refuse(const Batch& batch, u32 (&indices)[STRIP_ITEMS], Fault fault) const {
        report(batch.faults, page.chunk, fault);
#pragma unroll
        for (int item = 0; item < STRIP_ITEMS; ++item) indices[item] = ABSENT;
        return page;
    }
};
