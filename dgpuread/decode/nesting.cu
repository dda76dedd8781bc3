// Builds one node of a nested column from the levels of a leaf below it. A slot starts a row of the node when its
// repetition level is at most the node's and its definition level reaches the list above; likewise for a list's items.
//
// A warp owns a strip of slots. It counts rows and items, and after a prefix sum writes the rows that start in its
// strip. The validity bitmap starts as ones, and bits are cleared atomically.
#include "cuda/common.cuh"

constexpr int THREADS = 256;
constexpr int STRIP = 1024;

struct Levels {
    const u8* definitions;
    const u8* repetitions;  // null where the leaf is under no list
    i64 slots;
    i64 strips;
    int repetition;
    int exists;  // the definition level from which a slot is a row of this node
    int valid;   // and from which that row is not null
};

struct Slot {
    bool is_row;
    bool is_item;
    bool is_null;
};

DEVICE Slot classify(const Levels& levels, i64 slot) {
    if (slot >= levels.slots) return {};
    const int definition = levels.definitions[slot], repetition = levels.repetitions ? levels.repetitions[slot] : 0;
    return {repetition <= levels.repetition && definition >= levels.exists,
            repetition <= levels.repetition + 1 && definition > levels.valid, definition < levels.valid};
}

// `counts` gets each strip's rows, and then each strip's items.
KERNEL(THREADS) count_rows(Levels levels, u32* counts) {
    const i64 strip = global_thread() / WARP;
    if (strip >= levels.strips) return;
    u32 both = 0;
#pragma unroll 8
    for (int i = lane_id(); i < STRIP; i += WARP) {
        const Slot slot = classify(levels, strip * STRIP + i);
        both += slot.is_row | slot.is_item << 16;
    }
    both = warp_sum(both);
    if (lane_id() == 0) counts[strip] = both & 0xFFFF, counts[levels.strips + strip] = both >> 16;
}

// Each output may be null. `slots` gets the slot at which each row starts. `has_nulls` is set if a row is null.
KERNEL(THREADS) write_rows(Levels levels, const i64* starts, u32* validity, i64* offsets, i64* slots, u32* has_nulls) {
    const i64 strip = global_thread() / WARP;
    if (strip >= levels.strips) return;
    i64 rows = starts[strip], items = starts[levels.strips + strip] - starts[levels.strips];
    bool nulls = false;
#pragma unroll 4
    for (int i = lane_id(); i < STRIP; i += WARP) {
        const Slot slot = classify(levels, strip * STRIP + i);
        const u32 row_lanes = __ballot_sync(ALL_LANES, slot.is_row), item_lanes = __ballot_sync(ALL_LANES, slot.is_item);
        if (slot.is_row) {
            const i64 row = rows + __popc(row_lanes & lanes_below());
            if (offsets) offsets[row] = row ? items + __popc(item_lanes & lanes_below()) : 0;
            if (slots) slots[row] = strip * STRIP + i;
            if (validity && slot.is_null) nulls = true, atomicAnd(validity + row / WARP, ~(1u << row % WARP));
        }
        rows += __popc(row_lanes), items += __popc(item_lanes);
    }
    if (offsets && strip == levels.strips - 1 && lane_id() == 0) offsets[rows] = items;
    if (__any_sync(ALL_LANES, nulls) && lane_id() == 0) atomicOr(has_nulls, 1u);
}

// A thread owns a row of a fixed-size list, which has `size` items, or none if it is null.
KERNEL(THREADS) check_sizes(const i64* offsets, const u32* validity, i64 rows, i64 size, u32* wrong) {
    const i64 row = global_thread();
    if (row < rows && offsets[row + 1] - offsets[row] != (is_valid(validity, row) ? size : 0)) atomicOr(wrong, 1u);
}
