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
    const bool complete = lesser(page.definition.found, page.repetition.found) == strip.count;
    const u32 end = complete ? strip.end() : 0;
    u32 slots[STRIP_ITEMS], definitions[STRIP_ITEMS], repetitions[STRIP_ITEMS];
#pragma unroll
    for (int i = 0; i < STRIP_ITEMS; ++i) slots[i] = strip.owns(i) && complete ? strip.in_page(i) : ABSENT;
    read_integers(Stream(page.definition), strip.begin(), end, slots, definitions);
    if (leaf.repetitions) read_integers(Stream(page.repetition), strip.begin(), end, slots, repetitions);

    bool sound = complete;
    u32 rows = 0, present = 0, absent = 0;  // lane i keeps the bits of item i
#pragma unroll
    for (int i = 0; i < STRIP_ITEMS; ++i) {
        const bool owned = slots[i] != ABSENT;
        sound &= !owned || definitions[i] <= leaf.max_definition;
        if (owned && leaf.definitions) leaf.definitions[strip.slot(i)] = definitions[i];
        if (owned && leaf.repetitions) {
            const u32 highest = page.opens_chunk && !slots[i] ? 0 : lesser<u32>(leaf.max_repetition, definitions[i]);
            sound &= repetitions[i] <= highest || page.is_filler;
            leaf.repetitions[strip.slot(i)] = repetitions[i];
            rows += !repetitions[i];
        }
        const u32 with = __ballot_sync(ALL_LANES, owned && definitions[i] == leaf.max_definition);
        const u32 without = __ballot_sync(ALL_LANES, owned && definitions[i] != leaf.max_definition);
        if (lane_id() == i) present = with, absent = without;
    }
    if (lane_id() < STRIP_ITEMS) batch.present[i64(item) * STRIP_ITEMS + lane_id()] = present;
    if (absent && leaf.validity) atomicAnd(leaf.validity + strip.slot(lane_id()) / WARP, ~absent);
    const u32 values = warp_sum(__popc(present));
    const bool nulls = __any_sync(ALL_LANES, absent);
    if (!sound) report(batch.faults, page.chunk, BAD_LEVELS);
    if (leaf.repetitions) rows = warp_sum(rows);
    if (lane_id()) return;
    batch.ranks[item] = values;
    if (leaf.conversion == CODES) atomicAdd(&batch.pages[batch.owners[item]].value_count, values);
    if (rows) atomicAdd(chunk_rows + page.chunk, u64(rows));
    if (nulls && !leaf_has_nulls[page.leaf]) atomicOr(leaf_has_nulls + page.leaf, 1u);
}
