// The unit of work for levels and values is a strip: 256 slots of one page, owned by one warp, 8 to a lane.
#include "decode/runs.cuh"

constexpr int STRIP_ITEMS = STRIP / WARP;
constexpr int STRIP_WARPS = 4;
constexpr int STRIP_THREADS = STRIP_WARPS * WARP;
constexpr u32 ABSENT = 0xFFFFFFFFu;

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

    // For each of this lane's slots, which value of the returned page it holds, or ABSENT. The whole warp calls it.
    DEVICE const Page& locate(const Batch& batch, u32 (&indices)[STRIP_ITEMS]) const {
        if (page.has_nulls) {
            const u32 strip = page.first_strip + number;
            u32 rank = batch.ranks[strip] - batch.ranks[page.first_strip];
#pragma unroll
            for (int item = 0; item < STRIP_ITEMS; ++item) {
                const u32 present = batch.present[i64(strip) * STRIP_ITEMS + item];
                indices[item] = present >> lane_id() & 1 ? rank + __popc(present & lanes_below()) : ABSENT;
                rank += __popc(present);
            }
        } else {
#pragma unroll
            for (int item = 0; item < STRIP_ITEMS; ++item) indices[item] = owns(item) ? in_page(item) : ABSENT;
        }
        keep_below(page.values.found, indices, batch, TOO_FEW_VALUES);
        if (page.dictionary < 0) return page;

        const Page& dictionary = batch.pages[page.dictionary];
        IntegerCursor cursor{page.values};
#pragma unroll
        for (int item = 0; item < STRIP_ITEMS; ++item)
            if (indices[item] != ABSENT) indices[item] = lesser(cursor.at(indices[item]), ABSENT - 1);
        keep_below(dictionary.values.found, indices, batch, BAD_INDEX);
        return dictionary;
    }

    DEVICE void keep_below(u32 limit, u32 (&indices)[STRIP_ITEMS], const Batch& batch, Fault fault) const {
        u32 highest = 0;  // plus one, which makes ABSENT the lowest
#pragma unroll
        for (int item = 0; item < STRIP_ITEMS; ++item) highest = greater(highest, indices[item] + 1);
        if (highest <= limit) return;
        report(batch.faults, page.chunk, fault);
#pragma unroll
        for (int item = 0; item < STRIP_ITEMS; ++item) indices[item] = ABSENT;
    }
};
