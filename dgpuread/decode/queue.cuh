// The streams that wait to be indexed (index.cuh). One kernel enlists them, queue.cu sorts them, and a third hands out
// their tiles by ticket: first the first tile of every stream, then the second of each, so that few tiles must wait.
#include "decode/pages.cuh"

struct Job {
    Stream* stream;
    u32 first_tile;
    u32 tiles;
};

struct QueueCounts {
    u32 jobs;
    u32 tiles;
    u32 tickets;
};

struct Queue {
    QueueCounts* counts;  // these four start as zeros
    u32* lengths;         // how many jobs have 0, 1, ... `longest` tiles
    u64* links;           // for each tile
    u64* weights;
    Job* jobs;
    Job* sorted;  // longest first
    u32* rounds;  // the first ticket for tile number 0, 1, ... `longest`
    u64 longest;
};

DEVICE void enlist(const Queue& queue, Stream& stream) {
    const u32 tiles = parts_of(stream.size, INDEX_TILE);
    if (!tiles) return;
    queue.jobs[atomicAdd(&queue.counts->jobs, 1u)] = {&stream, atomicAdd(&queue.counts->tiles, tiles), tiles};
    atomicAdd(queue.lengths + tiles, 1u);
}

// The block's job and its tile of that, or false when none is left. The whole block calls it, once.
DEVICE bool take_ticket(const Queue& queue, Job& job, u32& tile) {
    __shared__ u32 ticket;
    if (blockIdx.x >= queue.counts->tiles) return false;
    if (threadIdx.x == 0) ticket = atomicAdd(&queue.counts->tickets, 1u);
    __syncthreads();
    tile = warp_last_not_above(queue.rounds, queue.longest + 1, ticket);
    job = queue.sorted[ticket - queue.rounds[tile]];
    return true;
}
