"""The loops over metadata that cannot stay in the interpreter. thrift.py is their only caller."""

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy
from libcpp.vector cimport vector

import numpy as np


cdef extern from "thrift.hpp" namespace "thrift" nogil:
    cpdef enum Opcode:
        SKIP, INTEGER, BINARY, RAW, UNION, BITS, STRUCT, LIST, CHAIN

    const int field_ids "thrift::FIELD_IDS"

    cdef struct Instruction:
        pass

    cdef cppclass Program:
        const Instruction* instructions
        vector[vector[int64_t]] blanks

    cdef cppclass Part:
        vector[vector[int64_t]] tables
        int64_t failed
        const char* reason

    vector[Part] flatten(const Program&, const uint8_t*, const int64_t*, const int64_t*, int64_t) except +


FIELD_IDS = field_ids


class Malformed(Exception):
    """Its arguments are the index of a message and what is wrong with it."""


cdef const uint8_t* checked(const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] sizes) except? NULL:
    cdef Py_ssize_t i
    for i in range(starts.shape[0]):
        if sizes[i] < 0 or starts[i] < 0 or sizes[i] > data.shape[0] - starts[i]:
            raise ValueError(f"range {i} lies outside the {data.shape[0]} bytes given")
    return &data[0] if data.shape[0] else NULL


def run(
    const int32_t[:, ::1] instructions, blanks, const uint8_t[::1] data, const int64_t[::1] starts,
    const int64_t[::1] sizes,
):
    cdef const uint8_t* base = checked(data, starts, sizes)
    cdef Program program
    cdef vector[Part] parts
    cdef int64_t[::1] cells
    cdef const int64_t* first_start
    cdef const int64_t* first_size
    cdef size_t part, table, count
    program.instructions = <const Instruction*> &instructions[0, 0]
    program.blanks = blanks
    if starts.shape[0]:
        first_start, first_size = &starts[0], &sizes[0]
        with nogil:
            parts = flatten(program, base, first_start, first_size, starts.shape[0])
    for part in range(parts.size()):
        if parts[part].failed >= 0:
            raise Malformed(parts[part].failed, parts[part].reason.decode())
    tables = []
    for table in range(program.blanks.size()):
        count = 0
        for part in range(parts.size()):
            count += parts[part].tables[table].size()
        tables.append(np.empty(count, np.int64))
        cells, count = tables[table], 0
        for part in range(parts.size()):
            if parts[part].tables[table].size():
                memcpy(&cells[count], parts[part].tables[table].data(), 8 * parts[part].tables[table].size())
                count += parts[part].tables[table].size()
    return tables


def differs_from_previous(const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] sizes):
    cdef const uint8_t* base = checked(data, starts, sizes)
    result = np.ones(starts.shape[0], np.uint8)
    cdef uint8_t[::1] differs = result
    cdef Py_ssize_t i
    for i in range(1, starts.shape[0]):
        differs[i] = sizes[i] != sizes[i - 1] or memcmp(base + starts[i], base + starts[i - 1], sizes[i]) != 0
    return result.view(np.bool_)
