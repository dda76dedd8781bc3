import numpy as np
import pytest

from dgpuread import cuda


@pytest.mark.parametrize("length", [0, 1, 2047, 2048, 70_001])
@pytest.mark.parametrize("dtype", ["u1", "u4", "i8"])
def test_counts_become_offsets(gpu, length, dtype):
    counts = np.random.default_rng(0).integers(0, min(np.iinfo(dtype).max, 2**40), length).astype(dtype)
    offsets = cuda.download(cuda.prefix_sum(cuda.upload(counts), length, counts.itemsize), np.int64)
    assert offsets.tolist() == [0, *np.cumsum(counts, dtype=np.int64)]
