"""Parquet's encodings and Snappy's elements, with the choices that the format allows and libraries do not offer."""

import itertools

import numpy as np
import pyarrow as pa

from tests.format.compact import varint, zigzag


def plain(values, dtype="<i4"):
    return np.array(values, dtype).tobytes()


def with_length(data):
    return len(data).to_bytes(4, "little") + data


def plain_strings(values):
    return b"".join(map(with_length, values))


def bits(values, width):
    """Packed from each byte's lowest bit up."""
    return sum(value << width * i for i, value in enumerate(values)).to_bytes(-(-len(values) * width // 8), "little")


def bits_from_the_top(values, width):
    """The deprecated BIT_PACKED."""
    return np.packbits([value >> shift & 1 for value in values for shift in reversed(range(width))]).tobytes()


def repeated_run(value, count, width):
    return varint(count << 1) + value.to_bytes(-(-width // 8), "little")


def packed_run(values, width):
    groups = -(-len(values) // 8)
    return varint(groups << 1 | 1) + bits(values, width).ljust(groups * width, b"\0")


def delta(values, type_bits=32, block=128, miniblocks=4, unused_width=0):
    """DELTA_BINARY_PACKED. Differences wrap, and `unused_width` is the bit width given to miniblocks past the end."""
    span, size = 1 << type_bits, block // miniblocks
    deltas = [(b - a + span // 2) % span - span // 2 for a, b in itertools.pairwise(values)]
    out = varint(block) + varint(miniblocks) + varint(len(values)) + zigzag(values[0] if values else 0)
    for start in range(0, len(deltas), block):
        part = deltas[start : start + block]
        least = min(part)
        minis = [[value - least for value in part[i : i + size]] for i in range(0, len(part), size)]
        widths = [max(mini).bit_length() for mini in minis]
        out += zigzag(least) + bytes(widths + [unused_width] * (miniblocks - len(minis)))
        for mini, width in zip(minis, widths, strict=True):
            out += bits(mini, width).ljust(size * width // 8, b"\0")
    return out


def delta_lengths(values, **options):
    return delta([len(value) for value in values], **options) + b"".join(values)


def _shared_prefix(a, b):
    size = min(len(a), len(b))
    return next((i for i in range(size) if a[i] != b[i]), size)


def delta_strings(values, **options):
    shared = [_shared_prefix(*pair) for pair in itertools.pairwise([b"", *values])]
    suffixes = [value[size:] for value, size in zip(values, shared, strict=True)]
    return delta(shared, **options) + delta_lengths(suffixes, **options)


def int96(microseconds):
    """Nanoseconds of the day, and the Julian day."""
    pairs = [(1000 * (value % 86_400_000_000), value // 86_400_000_000 + 2_440_588) for value in microseconds]
    return np.array(pairs, "<i8,<i4").tobytes()


def hadoop_lz4(data, block):
    frames = []
    for start in range(0, len(data), block):
        part = data[start : start + block]
        packed = pa.compress(part, "lz4_raw", asbytes=True)
        frames += [len(part).to_bytes(4, "big"), len(packed).to_bytes(4, "big"), packed]
    return b"".join(frames)


class Snappy:
    """A stream built element by element, and the bytes that it stands for."""

    def __init__(self):
        self.elements, self.output = bytearray(), bytearray()

    def literal(self, data, length_bytes=None):
        length = len(data) - 1
        if length_bytes is None:
            length_bytes = 0 if length < 60 else -(-length.bit_length() // 8)
        tag = bytes([59 + length_bytes << 2]) + length.to_bytes(length_bytes, "little") if length_bytes else None
        self.elements += (tag or bytes([length << 2])) + data
        self.output += data
        return self

    def copy(self, offset, length, offset_bytes=2):
        if offset_bytes == 1:
            self.elements += bytes([offset >> 8 << 5 | length - 4 << 2 | 1, offset & 255])
        else:
            self.elements += bytes([length - 1 << 2 | offset_bytes // 2 + 1]) + offset.to_bytes(offset_bytes, "little")
        start = len(self.output) - offset
        self.output += (self.output[start : start + length] * length)[:length]
        return self

    def stream(self):
        return varint(len(self.output)) + bytes(self.elements)
