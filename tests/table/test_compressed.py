"""Packed bytes without their constant planes."""

import numpy as np
import pytest

from dgpuread import cuda
from dgpuread.execute.spill import SpilledBytes
from dgpuread.table import compressed
from dgpuread.table.compressed import SHEET_BYTES, Excerpt
from dgpuread.table.packed import Packer

pytestmark = pytest.mark.usefixtures("gpu")
RANDOM = np.random.default_rng(1)


@cuda.stream_scope()
def compress(*arrays):
    """Each array gets a buffer that starts at an odd address."""
    packer = Packer()
    for array in arrays:
        packer.add_buffer(cuda.upload(np.insert(array.view(np.uint8), 0, 0)).view(1))
    return compressed.compress(packer)


@cuda.stream_scope()
def decompress(excerpts):
    target = cuda.empty(sum(excerpt.nbytes for excerpt in excerpts))
    compressed.decompress(excerpts, cuda.upload(np.concatenate([excerpt.sheets for excerpt in excerpts])), target)
    return cuda.download(target)


@pytest.mark.parametrize(
    ("values", "planes"),
    [
        (np.full(512, -7), 0),
        (np.arange(512) * 100 + 2**40, 0),  # Its differences are all equal.
        (np.cumsum(RANDOM.integers(8, size=512)) - 100, 6),
        (RANDOM.integers(1024, size=512), 20),
        (np.stack([RANDOM.integers(64, size=256), np.zeros(256, np.int64)], axis=1).ravel(), 6),  # decimals
        (RANDOM.integers(16, size=1024, dtype=np.int32), 16),
        (RANDOM.integers(128, size=4096, dtype=np.uint8), 112),
        (RANDOM.integers(256, size=4096, dtype=np.uint8), 128),
        (np.eye(1, 512, 511, np.int64)[0] << 63, 1),
    ],
)
def test_only_the_planes_that_vary_are_kept(values, planes):
    array, offsets = compress(values)
    assert offsets.tolist() == [0, 48 + 32 * planes]
    excerpt = Excerpt(array, offsets, 0, SHEET_BYTES)
    assert np.array_equal(decompress([excerpt]), values.view(np.uint8))
    assert np.array_equal(compressed.decompress_on_host(excerpt), values.view(np.uint8))


@pytest.mark.parametrize("window_bytes", [compressed.WINDOW_BYTES, 2 * SHEET_BYTES])
def test_any_ranges_come_back_on_the_device_and_on_the_host(monkeypatch, window_bytes):
    monkeypatch.setattr(compressed, "WINDOW_BYTES", window_bytes)
    monkeypatch.setattr(compressed, "HOST_BATCH_SHEETS", 3)
    random, arrays = np.random.default_rng(0), []
    for nbytes in [1, 64, 9000, 4096, 0, 70, *random.integers(5000, 15_000, 8)]:
        words = random.integers(256, size=(nbytes // 8 + 1, 8), dtype=np.uint8)
        constant = random.random(8) < 0.5
        words[:, constant] = words[0, constant]
        words = words.view(np.uint64).cumsum() if len(arrays) % 2 else words
        arrays.append(words.reshape(-1).view(np.uint8)[:nbytes])
    packed = np.concatenate([np.pad(array, (0, -len(array) % 64)) for array in arrays])
    array, offsets = compress(*arrays)
    assert len(array) < 0.9 * len(packed)

    ranges = [(0, len(packed)), (64, 0), (4096, 0), (4032, 128), (4096, 4096), (len(packed) - 64, 64)]
    ranges += [(64 * start, 64 * count) for start, count in random.integers(300, size=(10, 2))]
    excerpts = [SpilledBytes(array, offsets).excerpt(*each) for each in ranges]
    expected = [packed[start : start + nbytes] for start, nbytes in ranges]
    assert np.array_equal(decompress(excerpts), np.concatenate(expected))
    assert all(map(np.array_equal, map(compressed.decompress_on_host, excerpts), expected))


def test_no_bytes_take_none():
    array, offsets = compress()
    assert (len(array), offsets.tolist()) == (0, [0])
