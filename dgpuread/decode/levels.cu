// Decodes repetition and definition levels, for pages that may have nulls and for nested leaves.
//
// A warp owns a strip (strips.cuh). The validity bitmap starts as ones, and pages that share one of its words clear
// their own bits atomically.
#include "decode/strips.cuh"

KERNEL(STRIP_THREADS) decode_levels(Batch batch, u32 strips, u64* chunk_rows, u32* leaf_has_nulls) {
    const u32 item = warp_item();
    if (item >= strips) return;
    const Strip strip(batch, item);
    const Page& page = strip.page;
    if (!page.has_nulls && !strip.leaf.definitions) {
        if (lane_id() == 0) batch.ranks[item] = 0;
        return;
    }
    const Leaf leaf = strip.leaf;
    IntegerCursor definitions{page.definition}, repetitions{page.repetition};
    const bool complete = lesser(page.definition.found, page.repetition.found) == strip.count;
    bool sound = complete;
    u32 values = 0, rows = 0, nulls = 0;
#pragma unroll 2
    for (int i = 0; i < STRIP_ITEMS; ++i) {
        const bool owned = strip.owns(i) && complete;
        const u32 definition = owned ? definitions.at(strip.in_page(i)) : 0;
        sound &= definition <= leaf.max_definition;
        if (owned && leaf.definitions) leaf.definitions[strip.slot(i)] = definition;
        if (owned && leaf.repetitions) {
            const u32 repetition = repetitions.at(strip.in_page(i));
            const u32 highest = page.opens_chunk && !strip.in_page(i) ? 0 : lesser<u32>(leaf.max_repetition, definition);
            sound &= repetition <= highest || page.is_filler;
            leaf.repetitions[strip.slot(i)] = repetition;
            rows += !repetition;
        }
        const u32 present = __ballot_sync(ALL_LANES, owned && definition == leaf.max_definition);
        const u32 absent = __ballot_sync(ALL_LANES, owned) & ~present;
        values += __popc(present);
        nulls |= absent;
        if (lane_id() == 0) batch.present[i64(item) * STRIP_ITEMS + i] = present;
        if (lane_id() == 0 && absent && leaf.validity) atomicAnd(leaf.validity + strip.slot(i) / WARP, ~absent);
    }
    if (!sound) report(batch.faults, page.chunk, BAD_LEVELS);
    if (leaf.repetitions) rows = warp_sum(rows);
    if (lane_id()) return;
    batch.ranks[item] = values;
    if (leaf.conversion == CODES) atomicAdd(&batch.pages[batch.owners[item]].value_count, values);
    if (rows) atomicAdd(chunk_rows + page.chunk, u64(rows));
    if (nulls && !leaf_has_nulls[page.leaf]) atomicOr(leaf_has_nulls + page.leaf, 1u);
}
