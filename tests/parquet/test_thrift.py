import numpy as np
import pytest

from dgpuread import CorruptFileError
from dgpuread.parquet.runs import firsts
from dgpuread.parquet.thrift import ABSENT, Binary, Bits, Choice, Message, Raw, Rows, bytes_of
from tests.format.compact import I8, I64, pack, varint

MESSAGE = Message(
    "the sample",
    {1: "number", 2: {1: "flag"}, 3: Rows("items", {1: Binary("text")}), 4: Bits("bits"), 5: Raw("raw", Choice("one"))},
)
SAMPLE = {1: I64(-(2**63)), 2: {1: True}, 3: [{1: "ab"}, {}], 4: [0, 3, 900], 5: {2000: {}}}


def parse(*messages):
    data, sizes = np.frombuffer(b"".join(messages), np.uint8), np.array([len(m) for m in messages], np.int64)
    return data, MESSAGE.parse(data, firsts(sizes), sizes, "file{}".format)


def test_declared_fields_become_columns():
    data, tables = parse(pack(SAMPLE), pack({1: I8(-5), 2: {1: False}}), pack({}))
    found = tables["message"][["number", "flag", "items", "bits", "one"]].tolist()
    assert found == [(-(2**63), 1, 2, 9 + 2**62, 2000), (-5, 0, 0, ABSENT, ABSENT), (ABSENT, ABSENT, 0, ABSENT, ABSENT)]
    assert [bytes_of(data, item, "text") for item in tables["items"]] == [b"ab", b""]
    assert bytes_of(data, tables["message"][0], "raw") == pack(SAMPLE[5])


def test_unknown_fields_and_fields_of_another_type_are_skipped():
    double, pairs, uuid = b"\x67" + bytes(8), b"\x1b\x02\x51\x02\x01\x04\x02", b"\x1d" + bytes(16)
    others = pack({3: "not a list", 9: [[True, False]], 300: {1: [{2: "deep"}]}})[:-1]
    _, tables = parse(double + pairs + uuid + b"\x05\x02\x0e\x00", others + b"\x05\x02\x10\x00")
    assert tables["message"][["number", "items"]].tolist() == [(7, 0), (8, 0)]


def test_every_prefix_of_a_message_is_refused():
    whole = pack(SAMPLE)
    for size in range(len(whole)):
        with pytest.raises(CorruptFileError, match="file1: the sample is damaged: it ends early"):
            parse(whole, whole[:size], whole)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"\x9c" * 100_000, "nests too deeply"),
        (b"\x15" + b"\xff" * 11, "too long"),
        (b"\x9e", "unknown type"),
        (b"\x99\xf1" + varint(2**63), "ends early"),
        (b"\x9b" + varint(2**63) + b"\x11", "ends early"),
    ],
    ids=range(5),
)
def test_a_message_cannot_exhaust_the_stack_or_the_clock(message, reason):
    with pytest.raises(CorruptFileError, match=reason):
        parse(message)


def test_threads_keep_messages_in_order():
    _, tables = parse(*(pack({1: i, 3: [{1: bytes(1000 + i)}] * (i % 3)}) for i in range(900)))
    assert tables["message"]["number"].tolist() == list(range(900))
    assert tables["items"]["text_size"].tolist() == [1000 + i for i in range(900) for _ in range(i % 3)]


def test_a_range_outside_the_data_is_never_read():
    with pytest.raises(ValueError, match="outside"):
        MESSAGE.parse(np.zeros(4, np.uint8), np.array([2]), np.array([3]), str)
