// Spreads items of work, such as the tiles of many pages, over a grid.
#include "cuda/common.cuh"

struct Work {
    const u32* starts;  // each owner's first item, and then the total
    u32 owners;
    u32 total;
};

// Whose `item` is. The whole warp calls it, and searches 32 ways at a time.
DEVICE u32 find_owner(const Work& work, u32 item) {
    u32 low = 0;
    for (u32 count = work.owners; count > 1;) {
        const u32 step = (count + WARP - 1) / WARP, mine = lane_id() * step;
        const u32 passed = step * (__popc(__ballot_sync(ALL_LANES, mine < count && work.starts[low + mine] <= item)) - 1);
        low += passed;
        count = lesser(step, count - passed);
    }
    return low;
}
