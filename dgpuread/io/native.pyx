"""Python's interface to the native I/O threads. Callers check their ranges, and every wait here releases the GIL."""

import os

import numpy as np

from dgpuread.cuda import driver
from dgpuread.errors import CorruptFileError

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pylifecycle cimport Py_AtExit
from libc.stdint cimport int64_t, uintptr_t
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "staging.hpp" namespace "dgpuread" nogil:
    void count_forks()
    void halt_threads() noexcept

    cdef cppclass Source:
        string path
        const char* address
        int64_t size, modified

    cdef struct Range:
        pass

    cdef struct Status:
        pass

    cdef struct Driver:
        pass

    cdef enum Cause:
        SYSTEM_ERROR, SHORT_READ, CHANGED, DRIVER_ERROR

    cdef struct Failure:
        Cause cause
        int64_t source
        int code

    cdef cppclass Job:
        pass

    cdef cppclass StatJob(Job):
        StatJob(const vector[string]&, Status*)

    cdef cppclass HostRead(Job):
        HostRead(const vector[Source]&, const Range*, size_t, char*) except +
        Failure failure

    cdef cppclass DeviceRead(Job):
        DeviceRead(const vector[Source]&, const Range*, size_t, char*, const Driver&, size_t, size_t, int64_t) except +
        Failure failure
        bint stages()
        void close_files()
        int order_stream_after_copies()
        int await_copies()

    cdef cppclass Pool:
        Pool(size_t)
        bint inherited()
        void submit(Job&) except +
        void run(Job&) except +
        bint wait(Job&, int)
        void withdraw(Job&)


cdef int SIGNAL_CHECK_MS = 100
STATUS = np.dtype([("error", "i8"), ("mode", "i8"), ("size", "i8"), ("modified", "i8")])

count_forks()
Py_AtExit(halt_threads)


def changed(name):
    return CorruptFileError(f"{name}: the file changed after it was opened")


cdef string encoded(str path) except *:
    if "\0" in path:
        raise ValueError(f"{path!r} holds a null character")
    try:
        return path.encode("ascii")
    except UnicodeEncodeError:
        return os.fsencode(path)


cdef raise_failure(Failure failure, names):
    if failure.cause == DRIVER_ERROR:
        driver.check("a copy to the device", failure.code)
    if failure.cause == SYSTEM_ERROR:
        raise OSError(failure.code, os.strerror(failure.code), names[failure.source])
    if failure.cause == SHORT_READ:
        raise CorruptFileError(f"{names[failure.source]}: a read came back short; the file changed after it was opened")
    if failure.cause == CHANGED:
        raise changed(names[failure.source])


cdef class SourceTable:
    """Where each source is: a path, an address, or None for one that the threads cannot read."""

    cdef vector[Source] sources
    cdef object names

    def __init__(self, list places, const int64_t[:] sizes, list versions, names):
        cdef size_t i
        self.names = names
        self.sources.resize(len(places))
        for i, place in enumerate(places):
            self.sources[i].size = sizes[i]
            if isinstance(place, str):
                self.sources[i].path = encoded(place)
                self.sources[i].modified = versions[i]
            elif place is not None:
                self.sources[i].address = <const char*><uintptr_t>place


cdef class Threads:
    """`count` threads that start with their first job, and pin their staging buffers when they first need them."""

    cdef Pool* readers
    cdef Pool* copier  # Copies that need no staging share one stream, so that the first one to start ends first.
    cdef readonly size_t count, staging_buffers, staging_bytes

    def __cinit__(self, size_t count, size_t staging_buffers, size_t staging_bytes):
        self.readers, self.copier = new Pool(count), new Pool(1)
        self.count, self.staging_buffers, self.staging_bytes = count, staging_buffers, staging_bytes

    def __dealloc__(self):
        if self.readers and not self.readers.inherited():
            with nogil:
                del self.readers, self.copier

    def stat(self, list paths):
        cdef vector[string] native
        for path in paths:
            native.push_back(encoded(path))
        results = np.empty(len(paths), STATUS)
        cdef unique_ptr[StatJob] job
        job.reset(new StatJob(native, <Status*><uintptr_t>results.ctypes.data))
        with nogil:
            self.readers.run(job.get()[0])
        return results

    def read(self, SourceTable table, ranges, output):
        cdef const Range* first = <const Range*><uintptr_t>ranges.ctypes.data
        cdef char* target = <char*><uintptr_t>output.ctypes.data
        cdef unique_ptr[HostRead] job
        job.reset(new HostRead(table.sources, first, len(ranges), target))
        with nogil:
            self.readers.run(job.get()[0])
        raise_failure(job.get().failure, table.names)


# The garbage collector must not see this class, or it could free the buffers in a cycle while copies are in flight.
@cython.no_gc
cdef class Transfer:
    """Ranges on their way to device address `output`. It holds `owners` until no copy can touch them."""

    cdef DeviceRead* job
    cdef Pool* pool
    cdef Threads threads
    cdef SourceTable table
    cdef object owners

    def __cinit__(self, Threads threads, SourceTable table, ranges, uintptr_t output, const uintptr_t[::1] calls, owners):
        cdef const Range* first = <const Range*><uintptr_t>ranges.ctypes.data
        cdef size_t count = len(ranges)
        if calls.nbytes != sizeof(Driver):
            raise ValueError("the driver's functions do not match struct Driver")
        cdef const Driver* functions = <const Driver*>&calls[0]
        self.threads, self.table, self.owners = threads, table, owners
        with nogil:
            self.job = new DeviceRead(
                table.sources, first, count, <char*>output, functions[0],
                threads.count, threads.staging_buffers, threads.staging_bytes,
            )
        self.pool = threads.readers if self.job.stages() else threads.copier

    def __dealloc__(self):
        if self.job and not self.pool.inherited():
            with nogil:
                self.settle()
                del self.job

    cdef void settle(self) noexcept nogil:
        self.pool.withdraw(self.job[0])
        self.job.await_copies()  # If this fails the context is lost, and no copy is running any more.

    def start(self):
        self.pool.submit(self.job[0])

    def wait(self):
        """Wait until every copy is queued, and order the calling thread's stream after them."""
        cdef bint issued = self.pool.wait(self.job[0], 0)
        while not issued:
            with nogil:
                issued = self.pool.wait(self.job[0], SIGNAL_CHECK_MS)
            PyErr_CheckSignals()
        raise_failure(self.job.failure, self.table.names)
        cdef int status
        with nogil:
            status = self.job.order_stream_after_copies()
        driver.check("cuStreamWaitEvent", status)

    def close(self):
        if not self.pool.inherited():
            with nogil:
                self.settle()
                self.job.close_files()
        self.owners = None
