// Decodes repetition and definition levels, for pages that may have nulls and for nested leaves.
//
// A warp owns a strip (strips.cuh). The validity bitmap starts as ones, and pages that share one of its words clear
// their own bits atomically.
#include "decode/strips.cuh"

KERNEL(STRIP_THREADS) decode_levels(Tables tables, Work strips, u32* value_counts, u64* chunk_rows, u32* leaf_has_nulls) {
    const u32 item = warp_item();
    if (item >= strips.total) return;
    const u32 page_number = find_owner(strips, item);
    const Strip strip(tables, page_number, item - strips.starts[page_number]);
    const Page& page = strip.page;
    const Leaf leaf = strip.leaf;
    IntegerCursor definitions{page.definition}, repetitions{page.repetition};
    const bool complete = lesser(page.definition.found, page.repetition.found) == strip.count;
    const bool opens_chunk = !page_number || (&page)[-1].chunk != page.chunk || (&page)[-1].is_dictionary;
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
            sound &= repetition <= (opens_chunk && !strip.in_page(i) ? 0 : leaf.max_repetition) && repetition <= definition;
            leaf.repetitions[strip.slot(i)] = repetition;
            rows += !repetition;
        }
        const u32 present = __ballot_sync(ALL_LANES, owned && definition == leaf.max_definition);
        const u32 absent = __ballot_sync(ALL_LANES, owned) & ~present;
        values += __popc(present);
        nulls |= absent;
        if (lane_id() == 0) tables.present[i64(item) * STRIP_ITEMS + i] = present;
        if (lane_id() == 0 && absent && leaf.validity) atomicAnd(leaf.validity + strip.slot(i) / WARP, ~absent);
    }
    if (!sound) report(tables.faults, page.chunk, BAD_LEVELS);
    if (leaf.repetitions) rows = warp_sum(rows);
    if (lane_id()) return;
    value_counts[item] = values;
    if (rows) atomicAdd(chunk_rows + page.chunk, u64(rows));
    if (nulls && !leaf_has_nulls[page.leaf]) atomicOr(leaf_has_nulls + page.leaf, 1u);
}
