// Folds rows into one cell for each group. aggregate.cu and digits.cu supply the operations.
//
// A block owns one accumulator over one range of rows. With few groups it first collects them in shared memory, in as
// many copies of the cells as fit, so that threads seldom collide. Cells change only by atomics and are read only after
// a barrier or in a later kernel. Every operation is associative and commutative, so the result does not depend on the
// order in which the atomics land. A cell of all zeros is empty.
//
// An operation is a struct with these members:
//   Cell                       the Words that it keeps for a group
//   ITEMS                      rows that a thread takes at a time. More hide more latency, and take longer to compile
//   read(rows, ids, values)    makes a Cell of each row
//   combine(a, b)              merges two Cells
//   apply(cell, stride, value) merges a Cell atomically into memory, where its words lie `stride` apart
#include "ops/words.cuh"
#include "ops/sort/keys.cuh"

constexpr int THREADS = 256;
constexpr int MAX_ITEMS = 4;
constexpr int TILE = THREADS * MAX_ITEMS;
constexpr int SHARED_WORDS = 4096;
constexpr int ENOUGH_COPIES = 8;  // with fewer, the lanes of a warp that share a group combine their values first

enum Operation : i32 { COUNT, INTEGER_SUM, EXTREME };  // those of aggregate.cu

// Each group has a state of `state_words` words. An accumulator fills the cell at word `offset` of every state.
struct Accumulator {
    SortKey key;  // the input column
    u64* states;
    Operation operation;
    i32 state_words;
    i32 offset;
    bool merges;  // whether the input column holds partial states instead of values
};

struct GroupIds {
    const void* ids;  // null when all rows are in group 0
    i64 groups;
    i64 length;
    i64 rows_per_block;
    i32 width;  // of an id, in bytes
};

// Where a block adds its rows: in shared memory, or straight into the states.
struct Cells {
    u64* first;
    i64 group_stride;
    i64 word_stride;
    int copies;  // a power of two. The copies of a cell are adjacent
};

template <class T, int ITEMS> DEVICE void load_typed(const void* data, const i64 (&rows)[ITEMS], i64 (&out)[ITEMS]) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) out[item] = static_cast<const T*>(data)[rows[item]];
}

// The type is chosen outside the loop, so that all of a thread's loads are in flight together.
template <int ITEMS>
DEVICE void load_integers(const void* data, int width, const i64 (&rows)[ITEMS], i64 (&out)[ITEMS]) {
    if (width == 8) load_typed<i64>(data, rows, out);
    else if (width == 4) load_typed<i32>(data, rows, out);
    else if (width == 2) load_typed<i16>(data, rows, out);
    else load_typed<i8>(data, rows, out);
}

// The base of the operations that add integers.
template <int WORDS> struct Adding {
    using Cell = Words<WORDS>;
    DEVICE Cell combine(const Cell& a, const Cell& b) const { return add(a, b); }
    // The thread that wraps a word carries into the next one, so the words agree once all threads are done.
    DEVICE void apply(u64* cell, i64 stride, const Cell& value) const {
        bool carry = false;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            const u64 term = value.at[i] + carry;
            if (term) carry = atomicAdd(cell + i * stride, term) + term < term;
        }
    }
};

// Combines the values of the lanes that share an id, as a binary tree. The lowest of those lanes gets the result and
// keeps its id. The others get the id -1.
template <class Op> DEVICE void combine_lanes(const Op& op, i64& id, typename Op::Cell& value) {
    const u32 peers = __match_any_sync(ALL_LANES, id);
    u32 rank = __popc(peers & lanes_below());
    u32 peers_above = id < 0 ? 0 : peers & ~1u << lane_id();
    if (rank) id = -1;
    for (; __any_sync(ALL_LANES, peers_above); rank >>= 1) {
        typename Op::Cell other;
#pragma unroll
        for (int i = 0; i < sizeof value / 8; ++i)
            other.at[i] = __shfl_sync(ALL_LANES, value.at[i], (__ffs(peers_above) - 1) & 31);
        if (peers_above) value = op.combine(value, other);
        peers_above &= __ballot_sync(ALL_LANES, !(rank & 1));
    }
}

// Adds this block's rows to `cells`, except those that are null or in no group.
template <class Op> DEVICE void add_rows(const Op& op, const ColumnView& column, const GroupIds& in, Cells cells) {
    constexpr int ITEMS = Op::ITEMS;
    const i64 start = blockIdx.y * in.rows_per_block;
    const i64 stop = lesser(in.length, start + in.rows_per_block);
    u64* const own_copy = cells.first + (threadIdx.x & (cells.copies - 1));
    for (i64 first = start + warp_id() * WARP * ITEMS + lane_id(); first - lane_id() < stop; first += THREADS * ITEMS) {
        i64 rows[ITEMS], ids[ITEMS] = {};
        typename Op::Cell values[ITEMS];
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) rows[item] = lesser(first + item * WARP, stop - 1);
        if (in.ids) load_integers(in.ids, in.width, rows, ids);
        op.read(rows, ids, values);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            const i64 row = first + item * WARP;
            i64 id = row >= stop || value_index(column, row) == NULL_INDEX ? -1 : ids[item];
            if (cells.copies < ENOUGH_COPIES) combine_lanes(op, id, values[item]);
            if (id >= 0) op.apply(own_copy + id * cells.group_stride, cells.word_stride, values[item]);
        }
    }
}

// Runs one operation over this block's rows. Every thread must call it. `shared` has SHARED_WORDS words.
template <class Op> DEVICE void accumulate(const Op& op, const Accumulator& into, const GroupIds& in, u64* shared) {
    constexpr int WORDS = sizeof(typename Op::Cell) / 8;
    u64* const target = into.states + into.offset;
    if (in.groups > SHARED_WORDS / WORDS) return add_rows(op, into.key.column, in, {target, into.state_words, 1, 1});

    const int copies_that_fit = SHARED_WORDS / WORDS / int(in.groups);
    const int copies = lesser(THREADS, 1 << (31 - __clz(copies_that_fit)));
    const int cells = in.groups * copies;
    for (int i = threadIdx.x; i < cells * WORDS; i += THREADS) shared[i] = 0;
    __syncthreads();
    add_rows(op, into.key.column, in, {shared, copies, cells, copies});
    __syncthreads();
    for (int cell = threadIdx.x; cell - lane_id() < cells; cell += THREADS) {
        typename Op::Cell value;
        u64 any_bits = 0;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            value.at[i] = cell < cells ? shared[i * cells + cell] : 0;
            any_bits |= value.at[i];
        }
        i64 id = any_bits ? cell / copies : -1;
        combine_lanes(op, id, value);
        if (id >= 0) op.apply(target + id * into.state_words, 1, value);
    }
}
