"""Device memory: buffers, counted against a budget.

A buffer is allocated on the calling thread's stream, so it may pass to another thread only once the work on it has
finished, or with an event that orders the two streams. Any thread may drop it at any time.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dgpuread.cuda import blocks, driver
from dgpuread.errors import OutOfMemoryError

# Cached blocks may take the total this far above the peak of the live buffers.
SPARE_SHARE, SPARE_BYTES = 0.1, 256 << 20


class Budget(blocks.ByteCounter):
    """How much device memory this process's buffers hold, and may hold."""

    def __init__(self) -> None:
        super().__init__()
        self.limit: int | None = None  # None allows all that the GPU has
        self.reserved_bytes = 0  # that nothing else is expected to use. Within them, cached blocks may double the peak

    def reset_peak(self) -> None:
        self.peak, blocks.usage.peak = self.in_use, blocks.usage.in_use

    def available(self) -> int:
        """An upper bound on what can still be allocated: other processes may hold some of it."""
        return min(own._room() for own in (self, *_allowances.get()))

    def capacity(self) -> int:
        """The limit, or else all of the GPU's memory."""
        return self.limit or driver.device_info().memory

    def _room(self) -> int:
        return max(0, self.capacity() - self.in_use)

    def ceiling(self) -> int:
        """The size that live buffers and cached blocks together should stay below."""
        wanted = max(int(self.peak * (1 + SPARE_SHARE)) + SPARE_BYTES, min(2 * self.peak, self.reserved_bytes))
        return min(self.limit or sys.maxsize, wanted)

    @contextmanager
    def allowing(self, nbytes: int) -> Iterator[None]:
        """Limit the buffers allocated in this `with` block to `nbytes` in all. Other threads are not affected."""
        allowance = Budget()
        allowance.limit = max(1, nbytes)
        token = _allowances.set((*_allowances.get(), allowance))
        try:
            yield
        finally:
            _allowances.reset(token)

    def change(self, nbytes: int) -> None:
        with self._lock:
            if nbytes > 0 and nbytes > self._room():
                raise self.exhausted(nbytes)
            super().change(nbytes)

    def exhausted(self, nbytes: int) -> OutOfMemoryError:
        bound = f"the budget is {self.limit:,}" if self.limit else f"the GPU has {driver.device_info().memory:,}"
        return OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of device memory: {self.in_use:,} in use, {bound}")


budget = Budget()
_allowances: ContextVar[tuple[Budget, ...]] = ContextVar("allowances", default=())


class Buffer:
    """`nbytes` of device memory at address `ptr`, which live as long as `owner` does."""

    __slots__ = ("nbytes", "owner", "ptr")

    def __init__(self, ptr: int, nbytes: int, owner: object = None) -> None:
        self.ptr = ptr
        self.nbytes = nbytes
        self.owner = owner

    def view(self, start: int, nbytes: int | None = None) -> Buffer:
        """A part of this buffer, by default all from `start` on. It keeps the whole alive."""
        nbytes = self.nbytes - start if nbytes is None else nbytes
        if start < 0 or nbytes < 0 or start + nbytes > self.nbytes:
            raise IndexError(f"{nbytes} bytes from {start} lie outside a buffer of {self.nbytes}")
        return Buffer(self.ptr + int(start), int(nbytes), self.owner)

    @property
    def is_ours(self) -> bool:
        """Whether this is part of an allocation by `empty`, whose size is then `owner.nbytes`."""
        return type(self.owner) is _Allocation

    def __reduce__(self) -> str:
        raise TypeError("a device buffer cannot be pickled")


class _Allocation:
    """Owns a block, and its charge against the budget and the allowances that were in force."""

    __slots__ = ("block", "charged", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.block: tuple[int, int] | None = None
        self.nbytes = nbytes
        self.charged: list[Budget] = []

    def refund(self) -> None:
        while self.charged:
            self.charged.pop().change(-self.nbytes)

    def __del__(self, exiting=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if exiting():
            return
        self.refund()
        if self.block:
            blocks.give_back(*self.block)


class Reservation:
    """Charges the budget for device memory that does not come from `empty`, until this object is dropped."""

    nbytes = 0

    def __init__(self, nbytes: int) -> None:
        budget.change(nbytes)
        blocks.usage.change(nbytes)
        self.nbytes = nbytes
        blocks.evict(blocks.usage.in_use - budget.ceiling())

    def __del__(self, exiting=sys.is_finalizing) -> None:  # type: ignore[no-untyped-def]
        if not exiting():
            budget.change(-self.nbytes)
            blocks.usage.change(-self.nbytes)


def empty(nbytes: int) -> Buffer:
    """Uninitialised device memory. Kernels may rely on alignment to any power of two up to 16 that divides its size."""
    nbytes = int(nbytes)
    if nbytes < 0:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    if not nbytes:
        return Buffer(0, 0)
    allocation = _Allocation(nbytes)
    try:
        for payer in (*_allowances.get(), budget):
            payer.change(nbytes)
            allocation.charged.append(payer)
        allocation.block = blocks.take(nbytes, budget.ceiling())
    except OutOfMemoryError:
        allocation.refund()
        raise payer.exhausted(nbytes) from None
    return Buffer(allocation.block[0], nbytes, allocation)


def fill(buffer: Buffer, byte: int) -> Buffer:
    """Set every byte of `buffer`, and return it."""
    if buffer.nbytes:
        driver.call("cuMemsetD8Async", buffer.ptr, byte, buffer.nbytes, driver.STREAM)
    return buffer


def zeros(nbytes: int) -> Buffer:
    return fill(empty(nbytes), 0)


def copy(source: Buffer, target: Buffer | None = None) -> Buffer:
    """Copy `source` to the start of `target`, by default a new buffer, and return that."""
    target = empty(source.nbytes) if target is None else target
    if source.nbytes:
        driver.call("cuMemcpyDtoDAsync_v2", target.view(0, source.nbytes).ptr, source.ptr, source.nbytes, driver.STREAM)
    return target
