import io
import os
import pickle
import tarfile
import threading
import time
import traceback
import uuid

import fsspec
import pytest

import dgpuread as dgr
from dgpuread.io import coalesce, remote, routes
from dgpuread.io.sources import open_sources
from tests.io.support import expected, fetched, random_bytes, ranges, read
from tests.web_server import Handler, Server

pytest.importorskip("aiohttp")

SIZE = 3_000_000
DATA = random_bytes(SIZE)
SOME = ranges((0, 2_000_000, 10), (0, 0, 100), (0, 100, 50), (0, 5000, 10), (0, 20, 5), (0, 7, 0))


class Scripted(Handler):
    """Records each request, and lets the server's next fault, if it has one, answer a GET."""

    def do_GET(self):
        self.server.requests.append((self.command, self.headers.get("Range")))
        self.server.headers = self.headers
        if self.server.faults and self.command in self.server.faulty:
            return self.server.faults.pop(0)(self)
        return super().do_GET()


def status(code):
    return lambda handler: handler.begin(code, 0, {})


def hang_up(handler):
    handler.begin(206, 100, {})
    handler.close_connection = True


def too_short(handler):
    handler.begin(206, 1, {})
    handler.wfile.write(b"x")


def break_off_midway(handler):
    start, last = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
    handler.begin(206, last + 1 - start, {"Content-Range": f"bytes {start}-{last}/{SIZE}"})
    handler.wfile.write(b"x")
    handler.close_connection = True


def another_range(handler):
    handler.headers.replace_header("Range", "bytes=0-9")
    Handler.do_GET(handler)


def ignore_the_range(handler):
    del handler.headers["Range"]
    Handler.do_GET(handler)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(remote, "sleep", taken.append)
    return taken


@pytest.fixture(params=["obstore", "fsspec"])
def client(request, monkeypatch):
    """Runs a test with each of the two ways to read."""
    if request.param == "obstore":
        pytest.importorskip("obstore")
        monkeypatch.setattr(routes, "SMALLEST_FILE_WITH_OWN_CLIENT_BYTES", 0)
    else:
        monkeypatch.setattr(remote, "direct_file", lambda *arguments: None)
    return request.param


@pytest.fixture
def web(tmp_path, client):
    DATA.tofile(tmp_path / "data")
    fsspec.get_filesystem_class("http").clear_instance_cache()  # A port that is used again starts afresh.
    with Server(tmp_path, handler=Scripted) as server:
        server.requests, server.faults, server.faulty = [], [], ["GET"]
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("get", [read, fetched])
def test_near_ranges_share_a_request_and_nothing_else_is_asked(get, web):
    sources = open_sources(f"{web.url}/data")
    assert get(sources, SOME) == expected([DATA], SOME)
    assert sorted(web.requests) == [("GET", "bytes=0-5009"), ("GET", "bytes=2000000-2000009"), ("HEAD", None)]


def test_a_long_range_is_cut_into_requests_that_run_at_once(web, monkeypatch):
    monkeypatch.setattr(coalesce, "LARGEST_REQUEST_BYTES", SIZE // 10)
    together = threading.Barrier(10, timeout=30)
    web.faults += [lambda handler: (together.wait(), Handler.do_GET(handler))] * 10
    assert read(open_sources(f"{web.url}/data"), ranges((0, 0, SIZE))) == DATA.tobytes()
    assert len(web.requests) == 11


def test_passing_faults_are_tried_again_after_growing_pauses(web, pauses):
    web.faults += [status(503), status(500), status(429), hang_up, too_short, break_off_midway]
    assert read(open_sources(f"{web.url}/data"), SOME[:1]) == expected([DATA], SOME[:1])
    assert len(pauses) == 6 and pauses == sorted(pauses)


def test_a_fault_while_opening_is_not_taken_for_a_missing_file(web):
    web.faulty, web.faults = ["HEAD", "GET"], [status(503)] * 4
    assert open_sources(f"{web.url}/data").sizes.tolist() == [SIZE]


@pytest.mark.parametrize("get", [read, fetched])
@pytest.mark.parametrize(
    ("fault", "error", "attempts"),
    [
        (status(503), OSError, remote.ATTEMPTS),
        (too_short, dgr.CorruptFileError, remote.ATTEMPTS),
        (another_range, dgr.CorruptFileError, remote.ATTEMPTS),
        (status(204), dgr.CorruptFileError, remote.ATTEMPTS),
        (status(403), PermissionError, 1),
        (status(404), FileNotFoundError, 1),
        (status(400), OSError, 1),
    ],
)
def test_a_lasting_fault_names_the_file_and_no_credentials(get, fault, error, attempts, web, client):
    secret = uuid.uuid4().hex
    sources = open_sources(web.url.replace("//", f"//user:{secret}@") + f"/data?signature={secret}")
    web.faults += [fault] * 100
    with pytest.raises(error, match=f"{web.url}/data") as raised:
        get(sources, SOME[:1])
    assert 100 - len(web.faults) == max(attempts, 2 if client == "obstore" else 1)  # fsspec confirms a refusal.
    shown = [*traceback.format_exception(raised.value), sources.names, sources.relative, sources.members]
    assert secret not in repr(shown)


def test_slow_failures_are_tried_only_twice(web, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0)
    web.faults += [status(503)] * 3
    with pytest.raises(OSError, match="after 2 attempt"):
        read(open_sources(f"{web.url}/data"), SOME[:1])


def test_a_missing_file_is_not_tried_again(web, pauses):
    with pytest.raises(FileNotFoundError, match="absent"):
        open_sources([f"{web.url}/data", f"{web.url}/absent"])
    assert not pauses


@pytest.mark.parametrize("change", [lambda path: os.utime(path, ns=(1, 1)), lambda path: os.truncate(path, 10)])
def test_a_web_file_that_changed_is_an_error(change, web, tmp_path):
    sources = open_sources(f"{web.url}/data")
    change(tmp_path / "data")
    with pytest.raises(dgr.CorruptFileError, match="data: the file changed"):
        read(sources, SOME[:1])


def test_a_server_that_ignores_ranges_sends_the_file_once(web, client):
    web.faults += [ignore_the_range] * 9
    sources = open_sources(f"{web.url}/data")
    assert read(sources, SOME[:1]) + read(sources, SOME[1:]) == expected([DATA], SOME)
    assert len(web.faults) == (7 if client == "obstore" else 8)  # obstore hangs up when it sees the headers.


def test_urls_that_differ_only_in_their_query_have_different_tokens(web):
    first, again, other = (open_sources(f"{web.url}/data?id={number}").token() for number in (1, 1, 2))
    assert first == again != other


def test_storage_options_reach_the_server(web):
    read(open_sources(f"{web.url}/data", {"headers": {"Authorization": "Bearer 1"}}), SOME)
    assert web.headers["Authorization"] == "Bearer 1"


@pytest.fixture(scope="module")
def s3():
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": "http://{}:{}".format(*server.get_host_and_port())}
    store = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    store.mkdir("bucket")
    yield store, options
    # All servers of a process share their buckets. Older versions of `rm` leave a key that ends in a slash.
    for item in store.call_s3("list_objects_v2", Bucket="bucket").get("Contents", []):
        store.call_s3("delete_object", Bucket="bucket", Key=item["Key"])
    store.rmdir("bucket")
    server.stop()


def test_an_s3_folder_is_listed_and_read(s3, client, monkeypatch):
    if client == "obstore":
        monkeypatch.delattr(remote._Request, "_through_fsspec")
    store, options = s3
    store.pipe({"bucket/set/k=1/a": DATA.tobytes(), "bucket/set/k=2/b": b"b", "bucket/set/_SUCCESS": b""})
    store.call_s3("put_object", Bucket="bucket", Key="set/k=1/", Body=b"")
    for url in "s3://bucket/set", "s3://bucket/set/", "s3://bucket/set/*/*":
        sources = pickle.loads(pickle.dumps(open_sources(url, options)))
        assert sources.names == ["s3://bucket/set/k=1/a", "s3://bucket/set/k=2/b"]
        assert sources.relative == ["k=1/a", "k=2/b"]
    assert fetched(sources, SOME) == expected([DATA], SOME)
    assert read(open_sources("bucket/set/k=2/b", filesystem=store), ranges((0, 0, 1))) == b"b"
    with pytest.raises(FileNotFoundError, match="s3://bucket/absent"):
        open_sources("s3://bucket/absent", options)


@pytest.mark.parametrize("url", ["s3://bucket/changing", "s3://bucket/changing/a"])
@pytest.mark.parametrize("replacement", [b"after!", b"x"])
def test_an_s3_object_that_changed_is_an_error_until_it_is_opened_again(url, replacement, s3, client):
    store, options = s3
    store.pipe("bucket/changing/a", b"before")
    sources = open_sources(url, options)
    store.pipe("bucket/changing/a", replacement)
    with pytest.raises(dgr.CorruptFileError, match="changing/a: the file changed"):
        read(sources, ranges((0, 3, 3)))
    assert read(open_sources(url, options), ranges((0, 0, 1))) == replacement[:1]


class Slow(io.BytesIO):
    def read(self, size=-1):
        time.sleep(0.002)  # Another thread may now move the archive's one position.
        return super().read(size)


def test_the_files_of_a_tar_archive_are_read_one_at_a_time(tmp_path):
    contents, archive = [random_bytes(100, seed).tobytes() for seed in range(8)], Slow()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.parquet").write_bytes(content)
        writer.add(tmp_path, "data")
    archive.seek(0)
    sources = open_sources("data", filesystem=fsspec.filesystem("tar", fo=archive, skip_instance_cache=True))
    archive.seek(0)
    for copy in pickle.loads(pickle.dumps(sources)), sources:
        assert read(copy, ranges(*((number, 0, 100) for number in range(8)))) == b"".join(contents)
