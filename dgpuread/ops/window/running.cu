// Running sums, minima and maxima within groups: a segmented scan over the places of sorted_groups.cuh.
//
// A block owns a range of places, whatever groups they belong to, so one huge group uses the whole GPU. Each kernel
// is launched twice. The first launch writes only each block's total. The second reads the totals of the blocks before
// its own, and writes the result of each place to that place's row, which no other place has. The overflow flag
// changes only by atomicOr. The order of additions depends on the number of rows alone, so float sums are repeatable.
#include "ops/group/sorted_groups.cuh"
#include "ops/words.cuh"
#include "ops/sort/keys.cuh"

constexpr int THREADS = 256;
constexpr int ITEMS = 4;  // neighbouring places that one thread takes
constexpr int TILE = THREADS * ITEMS;
constexpr int TOTALS_PER_THREAD = 8;
constexpr int MAX_BLOCKS = THREADS * TOTALS_PER_THREAD;
constexpr int TOTAL_BYTES = 8 * (MAX_SUM_WORDS + 1);  // of the largest Run

struct Scan {
    SortedGroups groups;
    SortKey key;  // the values. Rows that are in no group are null in it
    u64* results;
    void* totals;
    u32* overflow;
    i64 places_per_block;       // a multiple of TILE
    u64 lowest[MAX_SUM_WORDS];  // the range that an integer sum must lie in
    u64 highest[MAX_SUM_WORDS];
};

// Each operation has a state of N words, and says how to make, combine and store one.

struct FloatSum {
    static constexpr int N = 1;
    static DEVICE Words<N> identity() { return {{1ull << 63}}; }  // -0.0
    static DEVICE Words<N> load(const Scan& scan, i64 index, i64) {
        return {{reinterpret_cast<const u64*>(scan.key.column.data)[index]}};
    }
    static DEVICE Words<N> combine(const Scan&, Words<N> a, Words<N> b) {
        return {{u64(__double_as_longlong(__longlong_as_double(a.at[0]) + __longlong_as_double(b.at[0])))}};
    }
    static DEVICE void store(const Scan& scan, i64 row, Words<N> sum) { scan.results[row] = sum.at[0]; }
};

// Sums integers of WORDS words with one word to spare, so that an overflow can be seen.
template <int WORDS> struct IntegerSum {
    static constexpr int N = WORDS + 1;
    static DEVICE Words<N> identity() { return {}; }
    static DEVICE Words<N> load(const Scan& scan, i64 index, i64) {
        Words<N> value = load_words<N>(reinterpret_cast<const u64*>(scan.key.column.data) + index * WORDS, WORDS);
        if (!scan.key.is_signed) value.at[WORDS] = 0;
        return value;
    }
    static DEVICE Words<N> combine(const Scan&, Words<N> a, Words<N> b) { return add(a, b); }
    static DEVICE void store(const Scan& scan, i64 row, Words<N> sum) {
        const Words<N> lowest = load_words<N>(scan.lowest, N), highest = load_words<N>(scan.highest, N);
        if (is_negative(subtract(sum, lowest)) || is_negative(subtract(highest, sum))) atomicOr(scan.overflow, 1u);
#pragma unroll
        for (int word = 0; word < WORDS; ++word) scan.results[row * WORDS + word] = sum.at[word];
    }
};

// Finds the earliest row whose value comes first in the key's order. For a number, the state carries its order word.
struct Extreme {
    static constexpr int N = 2, ROW = 0, WORD = 1;
    static constexpr u64 NO_ROW = ~0ull;
    static DEVICE Words<N> identity() { return {{NO_ROW, 0}}; }
    static DEVICE Words<N> load(const Scan& scan, i64 index, i64 row) {
        return {{u64(row), scan.key.column.reading == BYTES ? 0 : order_word(scan.key, index, 0)}};
    }
    static DEVICE Words<N> combine(const Scan& scan, Words<N> a, Words<N> b) {
        if (a.at[ROW] == NO_ROW) return b;
        if (b.at[ROW] == NO_ROW) return a;
        if (scan.key.column.reading == BYTES) return compare_values(scan.key, b.at[ROW], a.at[ROW]) < 0 ? b : a;
        return b.at[WORD] < a.at[WORD] ? b : a;
    }
    static DEVICE void store(const Scan& scan, i64 row, Words<N> best) {
        scan.results[row] = value_index(scan.key.column, row) == NULL_INDEX ? NO_ROW : best.at[ROW];
    }
};

// What a run of neighbouring places passes on: the state of its last group, and whether that group starts inside it.
template <class Op> struct Run {
    Words<Op::N> state;
    u64 restarts;  // a whole word, so that a stored total has no uninitialised padding
};

template <class Op> DEVICE Run<Op> empty_run() { return {Op::identity(), 0}; }

template <class Op> DEVICE Run<Op> join(const Scan& scan, Run<Op> earlier, Run<Op> later) {
    if (later.restarts) return later;
    return {Op::combine(scan, earlier.state, later.state), earlier.restarts};
}

// The run of the lane `distance` below this one, or an empty one if there is none. Every lane must call it.
template <class Op> DEVICE Run<Op> from_lane_below(Run<Op> run, int distance) {
#pragma unroll
    for (int word = 0; word < Op::N; ++word)
        run.state.at[word] = __shfl_up_sync(ALL_LANES, run.state.at[word], distance);
    run.restarts = __shfl_up_sync(ALL_LANES, u32(run.restarts), distance);
    if (lane_id() < distance) return empty_run<Op>();
    return run;
}

// Returns `carried` joined with the runs of the threads before this one, and joins those of all threads to `carried`.
// Every thread must call it. It may be called again at once.
template <class Op> DEVICE Run<Op> join_block(const Scan& scan, Run<Op> run, Run<Op>& carried) {
    __shared__ Run<Op> warp_totals[THREADS / WARP];
    for (int distance = 1; distance < WARP; distance *= 2) run = join(scan, from_lane_below(run, distance), run);
    const Run<Op> in_warp = from_lane_below(run, 1);
    __syncthreads();
    if (lane_id() == WARP - 1) warp_totals[warp_id()] = run;
    __syncthreads();
    Run<Op> before_warp = carried;
    for (int warp = 0; warp < THREADS / WARP; ++warp) {
        if (warp == warp_id()) before_warp = carried;
        carried = join(scan, carried, warp_totals[warp]);
    }
    return join(scan, before_warp, in_warp);
}

template <class Op> DEVICE void scan_block(const Scan& scan, bool writes_results) {
    const SortedGroups& groups = scan.groups;
    Run<Op>* totals = static_cast<Run<Op>*>(scan.totals);
    Run<Op> carried = empty_run<Op>();
    if (writes_results && blockIdx.x) {
        Run<Op> mine = empty_run<Op>();
        const u32 first = threadIdx.x * TOTALS_PER_THREAD, last = lesser<u32>(first + TOTALS_PER_THREAD, blockIdx.x);
        for (u32 block = first; block < last; ++block) mine = join(scan, mine, totals[block]);
        join_block(scan, mine, carried);
    }
    const i64 start = blockIdx.x * scan.places_per_block, stop = lesser(start + scan.places_per_block, groups.length);
    for (i64 tile = start; tile < stop; tile += TILE) {
        const i64 first = tile + threadIdx.x * ITEMS;
        i64 rows[ITEMS], indices[ITEMS];
        Run<Op> runs[ITEMS], mine = empty_run<Op>();
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) rows[item] = first + item < stop ? row_at(groups, first + item) : -1;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            indices[item] = rows[item] < 0 ? NULL_INDEX : value_index(scan.key.column, rows[item]);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            runs[item].state = indices[item] == NULL_INDEX ? Op::identity() : Op::load(scan, indices[item], rows[item]);
            runs[item].restarts = rows[item] >= 0 && starts_group(groups, first + item);
        }
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) mine = join(scan, mine, runs[item]);
        Run<Op> running = join_block(scan, mine, carried);
        if (!writes_results) continue;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            running = join(scan, running, runs[item]);
            if (rows[item] >= 0) Op::store(scan, rows[item], running.state);
        }
    }
    if (!writes_results && threadIdx.x == 0) totals[blockIdx.x] = carried;
}

KERNEL(THREADS) sum_floats(Scan scan, bool writes_results) { scan_block<FloatSum>(scan, writes_results); }
KERNEL(THREADS) sum_integers_8(Scan scan, bool writes_results) { scan_block<IntegerSum<1>>(scan, writes_results); }
KERNEL(THREADS) sum_integers_16(Scan scan, bool writes_results) { scan_block<IntegerSum<2>>(scan, writes_results); }
KERNEL(THREADS) sum_integers_32(Scan scan, bool writes_results) { scan_block<IntegerSum<4>>(scan, writes_results); }
KERNEL(THREADS) find_extremes(Scan scan, bool writes_results) { scan_block<Extreme>(scan, writes_results); }
