"""XXH64, and the probe of a split-block Bloom filter. bloom.py is their only caller."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

import numpy as np

cdef uint64_t P1 = 0x9E3779B185EBCA87ULL
cdef uint64_t P2 = 0xC2B2AE3D27D4EB4FULL
cdef uint64_t P3 = 0x165667B19E3779F9ULL
cdef uint64_t P4 = 0x85EBCA77C2B2AE63ULL
cdef uint64_t P5 = 0x27D4EB2F165667C5ULL
cdef uint32_t[8] SALTS = [
    0x47B6137BU, 0x44974D91U, 0x8824AD5BU, 0xA2B7289DU, 0x705495C7U, 0x2DF1424BU, 0x9EFC4947U, 0x5C6BFB31U
]


cdef uint64_t rotate(uint64_t x, int bits) noexcept:
    return x << bits | x >> (64 - bits)


cdef uint64_t take(const uint8_t** at, size_t size) noexcept:
    cdef uint64_t value = 0
    memcpy(&value, at[0], size)
    at[0] += size
    return value


cdef uint64_t mix(uint64_t state, uint64_t word) noexcept:
    return rotate(state + word * P2, 31) * P1


def xxh64(bytes value):
    cdef const uint8_t* at = value
    cdef const uint8_t* end = at + len(value)
    cdef uint64_t[4] lanes = [P1 + P2, P2, 0, 0 - P1]
    cdef uint64_t state = P5
    cdef int i
    if len(value) >= 32:
        while end - at >= 32:
            for i in range(4):
                lanes[i] = mix(lanes[i], take(&at, 8))
        state = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18)
        for i in range(4):
            state = (state ^ mix(0, lanes[i])) * P1 + P4
    state += len(value)
    while end - at >= 8:
        state = rotate(state ^ mix(0, take(&at, 8)), 27) * P1 + P4
    if end - at >= 4:
        state = rotate(state ^ take(&at, 4) * P1, 23) * P2 + P3
    while at < end:
        state = rotate(state ^ take(&at, 1) * P5, 11) * P1
    state = (state ^ state >> 33) * P2
    state = (state ^ state >> 29) * P3
    return state ^ state >> 32


cdef bint holds(const uint8_t[::1] data, int64_t start, uint64_t blocks, uint64_t key) except -1:
    """The key's high half picks a block of eight words, and its low half a bit in each."""
    cdef int64_t block = start + 32 * ((key >> 32) * blocks >> 32)
    cdef uint32_t bit
    cdef int word
    for word in range(8):
        bit = <uint32_t> (<uint32_t> key * SALTS[word]) >> 27
        if not data[block + 4 * word + (bit >> 3)] >> (bit & 7) & 1:
            return False
    return True


def hold_any(const uint8_t[::1] data, const int64_t[:] starts, const int64_t[:] blocks, const uint64_t[:] keys):
    result = np.zeros(starts.shape[0], np.bool_)
    cdef Py_ssize_t i, k
    for i in range(starts.shape[0]):
        for k in range(keys.shape[0]):
            if holds(data, starts[i], blocks[i], keys[k]):
                result[i] = True
                break
    return result
