// The parts of a cast that are not an expression. A thread owns the one element that it writes.
#include "cuda/common.cuh"

KERNEL(256) number_rows(i32* codes, i64 rows) {
    if (const i64 row = global_thread(); row < rows) codes[row] = i32(row);
}

KERNEL(256) and_bitmaps(const u32* a, const u32* b, u32* both, i64 words) {
    if (const i64 word = global_thread(); word < words) both[word] = a[word] & b[word];
}
