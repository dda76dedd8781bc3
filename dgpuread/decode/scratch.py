"""Scratch memory for a batch, and the layouts of the tables that the kernels share."""

from __future__ import annotations

from collections.abc import Mapping

from dgpuread import cuda

TABLES = cuda.Module("decode/strips.cuh")  # never launched: it declares every shared struct and constant
QUEUE = cuda.Module("decode/queue.cu")

ALIGNMENT = 32


def size_of(struct: str, count: int = 1) -> int:
    return TABLES.struct(struct).itemsize * count


class Scratch(dict[str, int]):
    """One allocation, with the address of each named part. Both arguments give sizes in bytes."""

    def __init__(self, zeroed: Mapping[str, int], unwritten: Mapping[str, int] | None = None) -> None:
        self._sizes = {**zeroed, **(unwritten or {})}
        starts, end = {}, 0
        for name, size in self._sizes.items():
            starts[name] = end
            end += size + -size % ALIGNMENT
        self._buffer = cuda.empty(end)
        cuda.fill(self._buffer.view(0, starts[next(iter(unwritten))] if unwritten else end), 0)
        super().__init__({name: self._buffer.ptr + start for name, start in starts.items()})

    def part(self, name: str, nbytes: int | None = None) -> cuda.Buffer:
        return cuda.Buffer(self[name], self._sizes[name] if nbytes is None else nbytes, self._buffer.owner)


def with_queue(
    streams: int, tiles: int, longest: int, zeroed: Mapping[str, int], unwritten: Mapping[str, int]
) -> tuple[Scratch, bytes]:
    """Scratch with these parts and those of a Queue of at most these sizes, and that Queue."""
    jobs, lengths = size_of("Job", streams), 4 * (longest + 1)
    scratch = Scratch(
        {"counts": size_of("QueueCounts"), "lengths": lengths, "links": 8 * tiles, "weights": 8 * tiles, **zeroed},
        {"jobs": jobs, "sorted": jobs, "rounds": lengths, **unwritten},
    )
    return scratch, TABLES.pack("Queue", {**scratch, "longest": longest})


def sort_queue(queue: bytes) -> None:
    QUEUE.launch("sort_jobs", 1, QUEUE.constant("THREADS"), queue)
