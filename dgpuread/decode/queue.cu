// Sorts a Queue's jobs by length, by counting. One block does it, with a barrier between the counts and their use.
#include "decode/queue.cuh"

constexpr int THREADS = 1024;

KERNEL(THREADS) sort_jobs(Queue queue) {
    const u32 jobs = queue.counts->jobs;
    u32 ended = 0, tickets = 0, total;
    for (u32 first = 0; first <= queue.longest; first += THREADS) {
        const u32 length = first + threadIdx.x, exactly = length <= queue.longest ? queue.lengths[length] : 0;
        const u32 longer = jobs - ended - exactly - block_exclusive_sum(exactly, total);
        ended += total;
        const u32 ticket = tickets + block_exclusive_sum(longer, total);
        tickets += total;
        if (length <= queue.longest) queue.rounds[length] = ticket, queue.lengths[length] = longer;
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < jobs; i += THREADS) queue.sorted[atomicAdd(queue.lengths + queue.jobs[i].tiles, 1u)] = queue.jobs[i];
}
