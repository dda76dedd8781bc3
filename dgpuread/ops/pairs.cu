// The pairs of rows that a join makes, from what the multimap found: count each tile, sum the counts, then write.
//
// A block owns a tile of probe rows, or in `write_groups` a piece as spans.cuh cuts them. The prefix sum gives it a
// stretch of the output that is its own, and within that a thread writes only its own cells.
#include "ops/spans.cuh"

struct Matches {
    const i32* found;    // the first built row of each probe row's key, or -1
    const i64* starts;   // with `members`, the multimap's groups. When null, a match makes one pair
    const i32* members;
    i64 length;
    i32 keeps_matched;
    i32 keeps_unmatched;  // each as one pair, whose built row is -1
};

// The pairs numbered from `start` to before `stop`.
struct Window {
    i64 start;
    i64 stop;
    u8* probe_rows;
    i32* built_rows;
    i64 width;  // of a probe row's index
};

DEVICE Span matches_of(const Matches& matches, i64 row) {
    if (row >= matches.length) return {0, 0};
    const i32 first = matches.found[row];
    if (first < 0) return {-1, matches.keeps_unmatched};
    if (!matches.starts) return {first, matches.keeps_matched};
    return {matches.starts[first], matches.starts[first + 1] - matches.starts[first]};
}

DEVICE void write_pair(const Window& window, i64 pair, i64 probe_row, i32 built_row) {
    if (pair < window.start || pair >= window.stop) return;
    if (window.width == 4) reinterpret_cast<i32*>(window.probe_rows)[pair - window.start] = probe_row;
    else reinterpret_cast<i64*>(window.probe_rows)[pair - window.start] = probe_row;
    window.built_rows[pair - window.start] = built_row;
}

KERNEL(THREADS) count_pairs(Matches matches, i64* totals) {
    i64 sum = 0;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
        sum += matches_of(matches, i64(blockIdx.x) * TILE + place_in_tile(item)).length;
    store_block_sum(sum, totals + blockIdx.x);
}

// With no groups, a probe row makes one pair or none.
KERNEL(THREADS) write_singles(Matches matches, const i64* tile_starts, i64 first_tile, Window window) {
    const i64 tile = first_tile + blockIdx.x, first = tile * TILE + place_in_tile(0);
    Span spans[ITEMS];
    int offsets[ITEMS], in_warp = 0, total;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) spans[item] = matches_of(matches, first + item * WARP);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
        const u32 kept = __ballot_sync(ALL_LANES, spans[item].length);
        offsets[item] = in_warp + __popc(kept & lanes_below());
        in_warp += __popc(kept);
    }
    const i64 start = tile_starts[tile] + block_exclusive_sum(lane_id() == WARP - 1 ? in_warp : 0, total);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
        if (spans[item].length) write_pair(window, start + offsets[item], first + item * WARP, spans[item].start);
}

KERNEL(THREADS) write_groups(Matches matches, const i64* tile_starts, i64 tiles, i64 first_piece, Window window) {
    __shared__ PieceMap map;
    const Piece piece = find_piece(tile_starts, tiles, first_piece + blockIdx.x);
    Span spans[ITEMS];
    i64 offsets[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
        spans[item] = matches_of(matches, piece.tile * TILE + place_in_tile(item));
        offsets[item] = spans[item].length;
    }
    tile_exclusive_sum(offsets);
    map.fill(piece, spans, offsets);
#pragma unroll 4
    for (int at = threadIdx.x; at < piece.size; at += THREADS) {
        const int row = map.row_at(at);
        const i64 member = map.shifts[row] + at;
        write_pair(window, piece.start + at, piece.tile * TILE + row, member < 0 ? -1 : matches.members[member]);
    }
}

// Sets the bit of each built row that was found. The bitmap starts as zeros and changes only by atomicOr; the
// volatile load can only miss a bit, which costs an atomic more.
KERNEL(THREADS) mark_found(const i32* found, i64 length, u32* marks) {
    const i64 row = global_thread();
    const i32 first = row < length ? found[row] : -1;
    if (first >= 0 && !(peek(marks + first / 32) >> first % 32 & 1)) atomicOr(marks + first / 32, 1u << first % 32);
}

KERNEL(THREADS) keep_marked(const i32* firsts, i64 length, const u32* marks, i32* kept) {
    const i64 row = global_thread();
    if (row < length) kept[row] = firsts[row] >= 0 && is_valid(marks, firsts[row]) ? firsts[row] : -1;
}
