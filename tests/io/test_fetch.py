import ctypes
import io
import os
import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dgpuread as dgr
from dgpuread import cuda
from dgpuread.io.fetch import fetch
from dgpuread.io.sources import open_sources
from tests.io.support import expected, fetched, pinned, random_bytes, ranges, read

KIB = 1024
SIZE = 100_000
both_ways = pytest.mark.parametrize("get", [read, fetched])


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def file(tmp_path):
    random_bytes(SIZE).tofile(tmp_path / "data")
    return tmp_path / "data"


@st.composite
def some_ranges(draw, sources):
    """Runs of ranges that touch, overlap, repeat, leave small gaps or jump."""
    found = []
    for _ in range(draw(st.integers(0, 8))):
        source, offset = draw(st.integers(0, sources - 1)), draw(st.integers(0, SIZE))
        sizes = st.sampled_from([0, 1, 7, 4095, 4096, 16384, 16385, 50_000])
        for size, gap in draw(
            st.lists(st.tuples(sizes, st.sampled_from([0, 0, 1, -3, -5000, 8192, 8193])), max_size=20)
        ):
            found.append((source, offset, min(size, SIZE - offset)))
            offset = min(SIZE, max(0, offset + size + gap))
    return ranges(*found)


@both_ways
@pytest.mark.parametrize("source_count", [5, 7], ids=["native", "through Python"])
def test_any_ranges_of_any_sources_land_back_to_back(get, source_count, tmp_path, use_threads, gpu):
    use_threads(3, 2, 16 * KIB)
    contents = [random_bytes(SIZE, seed) for seed in range(7)]
    for name, data in zip("abc", [*contents[:2], contents[5]], strict=True):
        data.tofile(tmp_path / name)
    fsspec.filesystem("memory").pipe("/any-ranges", contents[6].tobytes())
    on_device = cuda.upload(contents[4])
    cuda.synchronize()
    with open(tmp_path / "c", "rb") as opened:
        members = [tmp_path / "a", tmp_path / "b", contents[2], pinned(contents[3]), on_device, opened]
        sources = open_sources([*members, "memory://any-ranges"][:source_count])

        @settings(derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=HealthCheck)
        @given(some_ranges(source_count))
        def check(wanted):
            assert get(sources, wanted) == expected(contents, wanted)

        check()


@pytest.mark.parametrize(("size", "padding", "total"), [(0, 0, 0), (5, 0, 5), (0, 1, 16), (8, 8, 16), (9, 8, 32)])
def test_padding_is_zeros_up_to_a_multiple_of_16(size, padding, total):
    assert fetched(open_sources(b"x" * 9), ranges((0, 0, size)), padding) == (b"x" * size).ljust(total, b"\0")


@pytest.fixture
def copies(intercept):
    """Records the driver's copy calls: the size of a plain copy, or the sizes and the overlap flag of a batch."""
    calls = []

    def batch(real, targets, sources, sizes, count, attributes, *rest):
        flags = (ctypes.c_uint * 6).from_address(attributes)[5]
        calls.append((list((ctypes.c_size_t * count).from_address(sizes)), flags))
        return real(targets, sources, sizes, count, attributes, *rest)

    intercept("cuMemcpyBatchAsync_v2", batch)
    intercept("cuMemcpyAsync", lambda real, *arguments: calls.append(arguments[2]) or real(*arguments))
    return calls


def apart(sizes):
    return ranges(*[(0, 200 * KIB * place, size) for place, size in enumerate(sizes)][::-1])


@pytest.mark.parametrize("memory", [pinned, np.asarray], ids=["pinned", "pageable"])
@pytest.mark.parametrize(
    ("sizes", "overlap"),
    [
        ([1, 100, 4 * KIB], 1),
        ([128 * KIB] * 3, 1),
        ([128 * KIB + 1] * 3, 0),
        ([10, 128 * KIB + 1, 128 * KIB], 0),
    ],
)
def test_ranges_go_in_one_batch_that_overlaps_only_when_all_are_small(memory, sizes, overlap, copies):
    data = random_bytes(600 * KIB)
    assert fetched(open_sources(memory(data)), apart(sizes)) == expected([data], apart(sizes))
    assert copies == [(sizes, overlap)]


def test_a_driver_without_batches_gets_a_loop(copies, intercept):
    intercept("cuMemcpyBatchAsync_v2", None)
    data, sizes = random_bytes(600 * KIB), [5, 129 * KIB, 70]
    assert fetched(open_sources(pinned(data)), apart(sizes)) == expected([data], apart(sizes))
    assert copies == sizes


def test_neighbours_become_one_copy_and_staged_copies_fit_their_staging_buffers(copies):
    data = random_bytes(2500 * KIB)
    wanted = ranges(*[(0, start, 100 * KIB) for start in range(0, len(data), 100 * KIB)])
    assert fetched(open_sources(pinned(data)), wanted) == fetched(open_sources(data), wanted) == data.tobytes()
    assert sorted(copies) == [452 * KIB, 1024 * KIB, 1024 * KIB, 2500 * KIB]


def test_fetches_are_served_in_order_and_one_that_is_closed_is_given_up(intercept, use_threads, gpu):
    use_threads(1)
    go, sizes = threading.Event(), []
    intercept("cuMemcpyAsync", lambda real, *args: (go.wait(30), sizes.append(args[2]), real(*args))[-1])
    sources = open_sources(random_bytes(10))
    pending = [fetch(sources, ranges((0, 0, size))) for size in (1, 2, 3, 4)]  # None waits for the stuck thread.
    pending[2].close()
    assert len(sources.read(ranges((0, 0, 10)))) == 10
    go.set()
    assert pending[3].wait().nbytes == 4
    assert sizes == [1, 2, 4]
    with pytest.raises(ValueError, match="closed"):
        pending[2].wait()


def test_a_failed_copy_is_a_device_error_and_the_next_fetch_works(intercept):
    statuses = [1]
    intercept("cuMemcpyAsync", lambda real, *arguments: statuses.pop() if statuses else real(*arguments))
    with pytest.raises(dgr.DeviceError, match="copy to the device"):
        fetched(open_sources(b"abc"), ranges((0, 0, 3)))
    assert fetched(open_sources(b"abc"), ranges((0, 0, 3))) == b"abc"


@both_ways
@pytest.mark.parametrize("wanted", [(0, -1, 2), (0, 0, -1), (0, 1, SIZE), (0, 2**62, 2**62), (0, SIZE + 1, 0)])
def test_a_range_outside_its_file_is_refused(get, wanted, file):
    with pytest.raises(dgr.CorruptFileError, match=r"data: .* outside"):
        get(open_sources(file), ranges((0, 0, 1), wanted))


@both_ways
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda path: os.truncate(path, 10), dgr.CorruptFileError, "data: a read came back short"),
        (lambda path: os.truncate(path, 2 * SIZE), dgr.CorruptFileError, "data: the file changed"),
        (lambda path: os.utime(path, ns=(1, 1)), dgr.CorruptFileError, "data: the file changed"),
        (os.remove, FileNotFoundError, "data"),
    ],
)
def test_a_file_that_changed_is_an_error_that_leaves_nothing_behind(get, change, error, message, file, use_threads):
    use_threads(3, 2, 4 * KIB)
    sources, everything = open_sources([b"sound", file]), ranges((0, 0, 5), (1, 0, SIZE))
    get(sources, everything)
    before = open_descriptors(), cuda.budget.in_use
    change(file)
    with pytest.raises(error, match=message):
        get(sources, everything)
    assert (open_descriptors(), cuda.budget.in_use) <= before


@both_ways
def test_a_file_object_that_ends_early_is_an_error(get):
    raw = io.BytesIO(b"0123456789")
    sources = open_sources(io.BufferedReader(raw))
    raw.truncate(4)
    with pytest.raises(dgr.CorruptFileError, match="short"):
        get(sources, ranges((0, 2, 5)))


def run_script(script, *arguments):
    head = "import os, sys\nfrom tests.io.support import *\nfrom dgpuread.io.sources import open_sources\n"
    result = subprocess.run([sys.executable, "-c", head + script, *arguments], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_ten_thousand_files_in_any_order_need_few_descriptors(tmp_path):
    for number in range(10):
        (tmp_path / str(number)).write_bytes(b"%04d" % number)
    run_script(
        """
import resource
sources = open_sources([sys.argv[1]] * 1000)
wanted = ranges(*[(source, offset, 2) for offset in (0, 2) for source in range(10_000)])
fetched(sources, wanted[:2000])
descriptors = len(os.listdir("/proc/self/fd"))
resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors + 40,) * 2)
assert fetched(sources, wanted) == read(sources, wanted) == b"00" * 10_000 + b"00010203040506070809" * 1000
assert len(os.listdir("/proc/self/fd")) == descriptors
""",
        tmp_path,
    )


def test_a_forked_child_reads_and_a_process_exits_with_fetches_in_flight(file):
    run_script(
        """
import threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
sources, wanted = open_sources([sys.argv[1]] * 100), ranges(*[(source, 0, 100_000) for source in range(100)])
data = read(sources, wanted)
if not (child := os.fork()):
    sys.exit(read(open_sources([sys.argv[1]] * 100), wanted) != data)
assert os.waitpid(child, 0)[1] == 0

def forever():
    while True:
        fetched(sources, wanted)

pending = fetch(sources, wanted)
if not (child := os.fork()):
    held = pending._buffer  # The child cannot use the GPU, so it must not free this.
    pending.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
threading.Thread(target=forever, daemon=True).start()
pending = [fetch(sources, wanted) for _ in range(4)]
""",
        file,
    )


@both_ways
@pytest.mark.parametrize("cached_bytes", [0, 40 * KIB])
def test_files_that_the_page_cache_lacks_are_read_whole(tmp_path, get, cached_bytes):
    contents = [random_bytes(3 * SIZE)[start : start + SIZE] for start in (0, SIZE, 2 * SIZE)]
    for number, content in enumerate(contents[:2]):
        with open(tmp_path / str(number), "wb", buffering=0) as file:
            file.write(content)
            os.fsync(file)
            os.posix_fadvise(file.fileno(), cached_bytes, 0, os.POSIX_FADV_DONTNEED)
    sources = open_sources([tmp_path / "0", tmp_path / "1", contents[2]])
    descriptors, found = open_descriptors(), get(sources, ranges((0, 0, SIZE), (1, 0, SIZE), (2, 0, SIZE)))
    assert bytes(found) == b"".join(contents) and open_descriptors() == descriptors
