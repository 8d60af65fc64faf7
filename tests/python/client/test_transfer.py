"""Uploads and downloads: every dtype and layout, checksums, and broken connections."""

import concurrent.futures
import contextlib
import functools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from client.relay import Relay
from safetensors.numpy import save_file
from serving import serve
from wire import NUMPY_DTYPES

MIB = 1 << 20


def noise(size):
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)


@pytest.mark.parametrize("name", NUMPY_DTYPES)
def test_every_numpy_dtype_keeps_its_values(s, name):
    array = np.array([[0, 1, 2, 3], [4, 6, 1, 0]]).astype(NUMPY_DTYPES[name])
    x = s.upload(array)
    assert (x.dtype, x.shape) == (name, (2, 4))
    assert_same([x, x.astype("f32")], [array, array.astype(np.float32)])
    assert_same(s.program(lambda x: x)(array), array)


def test_four_bit_floats_travel_two_to_a_byte_low_half_first(s):
    array = np.array([0.5, -6], ml_dtypes.float4_e2m1fn)
    x = s.upload(array)
    assert x.tobytes() == b"\xf1"
    assert_same(x.numpy(out=np.empty_like(array)), array)


@pytest.mark.parametrize(
    "array",
    [
        normal(3, 4).T,
        normal(5, 6)[::-2, 1:],
        normal(3, 4).astype(">f4"),
        np.broadcast_to(np.float32(2), (3, 2)),
        np.float32(2),
        normal(0, 3),
    ],
)
def test_any_layout_uploads_as_its_values(s, array):
    got = s.upload(array).numpy()
    assert got.shape == array.shape and np.array_equal(got, array) and got.flags.writeable


def test_anything_with_dlpack_uploads_and_is_an_operand(s):
    class Foreign:
        __dlpack__ = normal(2, 3).__dlpack__
        __dlpack_device__ = normal(2, 3).__dlpack_device__

    assert_same(s.upload(Foreign()) + Foreign(), 2 * normal(2, 3))


def test_lists_upload_as_f32_or_as_asked(s):
    assert_same(s.upload([0.1, 2]), np.float32([0.1, 2]))
    assert_same(s.upload([0.1, 2], dtype="f64"), np.float64([0.1, 2]))


@pytest.mark.parametrize("make", [ts.asarray, None], ids=["asarray", "upload"])
def test_the_integers_of_a_list_are_exact_or_refused(s, make):
    make = make or s.upload
    keys = [2**64 - 1, 2**63 + 1, 7]
    for dtype in (None, "u64"):
        got = make(keys, dtype=dtype)
        assert (got.dtype, got.numpy().tolist()) == ("u64", keys)
    assert make([[2**53 + 1], [2.0]], dtype="i64").numpy().tolist() == [[2**53 + 1], [2]]
    assert make([2**63, 0.5]).dtype == "f32"
    for number, dtype in [(1.5, "i32"), (256, "u8"), (-1, "u32"), (np.nan, "i64"), (2**63, "i64")]:
        with refused(ts.InvalidArgument, "INVALID_DATA", f"{dtype} cannot hold {number}"):
            make([0, number], dtype=dtype)
    with refused(ts.InvalidArgument, "INVALID_DATA", "cannot hold -1"):
        make([2**63, -1])


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, np.asarray])
def test_raw_bytes_upload_as_any_dtype(s, wrap):
    x = s.upload(wrap(noise(68)), dtype="q8_0", shape=(2, 32))
    assert (x.dtype, x.shape, x.tobytes()) == ("q8_0", (2, 32), noise(68).tobytes())
    with refused(ts.InvalidArgument, "INVALID_DTYPE", "astype"):
        x.numpy()


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"1234", {"dtype": "f32"}),
        (b"1234", {"shape": (4,)}),
        (bytearray(b"1234"), {}),
        (b"123", {"dtype": "f32", "shape": (1,)}),
        (b"12345", {"dtype": "f32", "shape": (1,)}),
        (normal(2), {"dtype": "i32"}),
        (normal(2), {"dtype": "f32", "shape": (1, 2)}),
        (np.ones(2, np.complex64), {}),
        (np.ma.masked_less(normal(2), 0), {}),
        ("text", {"dtype": "u8"}),
        (object(), {}),
    ],
)
def test_an_upload_that_does_not_add_up_binds_nothing(s, data, options):
    with pytest.raises(ts.InvalidArgument):
        s.upload(data, "x", **options)
    assert "x" not in s


@pytest.mark.parametrize("size", [1, 127, 128, 16_384, MIB, MIB + 1, 3 * MIB + 200])
def test_every_length_of_chunk_travels_whole(s, size):
    x = s.upload(noise(size), checksum=True)
    assert x.tobytes(checksum=True) == noise(size).tobytes()


def test_a_transfer_above_the_message_limit_holds_no_second_copy(s):
    array, out = noise(80 * MIB), np.empty(80 * MIB, np.uint8)
    tracemalloc.start()
    try:
        assert s.upload(array).numpy(out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(out, array) and peak < 16 * MIB


@pytest.mark.parametrize("out", [normal(3, 2), normal(3, 2).T, np.zeros((2, 3), np.int32)])
def test_out_must_fit(s, out):
    with refused(ts.InvalidArgument, "INVALID_REQUEST"):
        s.upload(normal(2, 3)).numpy(out=out)


def test_a_refused_upload_stops_and_says_why(client):
    with client.session(memory_limit=MIB) as s, refused(ts.ResourceExhausted, "MEMORY_LIMIT") as e:
        s.upload(noise(32 * MIB))
    assert int(e.value.metadata["allowed_bytes"]) == MIB


def test_the_client_keeps_within_a_small_message_limit():
    array = normal(300, 300)
    flags = ["--max-message-size=128KiB", "--chunk-size=10000", "--default-fetch-size=1KiB"]
    with serve(*flags) as server, ts.connect(server.address) as client, client.session() as s:
        assert_same(s.upload(array) + array, 2 * array)
        double = s.program(lambda x: (x * 2, x[0]))
        assert_same(double(array), (2 * array, array[0]))
        assert_same(double(array, keep={1: "row"}), (2 * array, array[0]))
        assert [handle.name for handle in s.list()] == [double.name, "row"]


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay


@pytest.fixture
def relayed(relay):
    with ts.connect(relay.address, timeout=120) as client, client.session() as session:
        yield session


@pytest.mark.parametrize("checksum", [False, True])
def test_an_upload_resumes_after_each_break(relay, relayed, checksum):
    array = noise(48 * MIB)
    relay.cuts["up"] += [20 * MIB, 40 * MIB]
    x = relayed.upload(array, checksum=checksum)
    assert relay.cuts["up"] == [] and relay.passed["up"] < 80 * MIB  # From 0 it would be 88.
    assert np.array_equal(x.numpy(), array)


def test_an_upload_whose_answer_is_lost_is_not_sent_twice(relay, relayed, monkeypatch):
    channel = relayed._core.caller.channel
    upload = channel.upload

    def losing_the_answer(messages, **options):
        upload(messages, **options)
        raise ts.Unavailable("the connection broke")

    monkeypatch.setattr(channel, "upload", losing_the_answer)
    x = relayed.upload(noise(2 * MIB), "x", if_version={"x": 0})
    assert relay.passed["up"] < 3 * MIB and np.array_equal(x.numpy(), noise(2 * MIB))


def test_an_upload_that_never_gets_further_gives_up(relay, relayed):
    breaks = []
    relay.barred, relay.on_cut = b"elements", lambda: breaks.append(1)
    with refused(ts.Unavailable, ""):
        relayed.upload(np.frombuffer(relay.barred * (MIB // 2), np.uint8))
    assert 1 < len(breaks) < 10


def test_a_download_resumes_after_each_break(relay, relayed):
    array = noise(48 * MIB)
    x = relayed.upload(array)
    relay.cuts["down"] += [20 * MIB, 40 * MIB]
    assert np.array_equal(x.numpy(), array)
    assert relay.cuts["down"] == [] and relay.passed["down"] < 80 * MIB


def test_a_checked_download_survives_a_break(relay, relayed):
    x = relayed.upload(noise(8 * MIB))
    relay.cuts["down"].append(5 * MIB)
    assert np.array_equal(x.numpy(checksum=True), noise(8 * MIB)) and relay.cuts["down"] == []


def test_a_resumed_download_never_mixes_two_versions(relay, relayed, s):
    x = relayed.upload(noise(32 * MIB), "shared/resumed")
    relay.cuts["down"].append(24 * MIB)
    relay.on_cut = lambda: s.bind({"shared/resumed": ts.zeros(32 * MIB, dtype="u8", session=s)})
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        x.numpy()
    s.release("shared/resumed")


def test_a_checksum_catches_damage_in_either_direction(relay, relayed):
    array = np.frombuffer(b"tensor bytes" * 1000, np.uint8)
    relay.swap = (b"tensor bytes", b"tensor bites")
    with refused(ts.DataLoss, "CHECKSUM_MISMATCH"):
        relayed.upload(array, "x", checksum=True)
    assert "x" not in relayed

    x = relayed.upload(array)
    relay.swap = (b"tensor bytes", b"tensor bites")
    with refused(ts.DataLoss, "CHECKSUM_MISMATCH"):
        x.numpy(checksum=True)


def assert_rises_to(reports, total):
    done = [report[0] for report in reports]
    assert len(done) > 3 and done == sorted(done) and done[-1] == total
    assert {report[1] for report in reports} == {total}


def test_progress_counts_the_bytes_of_each_kind_of_transfer(s, tmp_path):
    array = noise(9 * MIB + 5)
    x = s.upload(array)
    save_file({"a": array[: 3 * MIB], "b": array[3 * MIB :]}, tmp_path / "m.safetensors")
    for transfer in (
        functools.partial(s.upload, array),
        functools.partial(s.upload_file, tmp_path / "m.safetensors"),
        x.numpy,
        x.tobytes,
    ):
        reports = []
        transfer(progress=lambda *report, reports=reports: reports.append(report))
        assert_rises_to(reports, array.size)


@pytest.mark.parametrize("after", [0, 5 * MIB - 1])
def test_a_progress_function_that_raises_stops_the_transfer(s, after):
    def stop(done, total):
        if done > after:
            raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        s.upload(noise(5 * MIB), "x", progress=stop)
    assert "x" not in s and s.info().memory_used_bytes < MIB
    with pytest.raises(KeyError, match="enough"):
        s.upload(noise(5 * MIB)).numpy(progress=stop)


def test_threads_transfer_at_once_on_one_session(s):
    def round_trip(size):
        return np.array_equal(s.upload(noise(size)).numpy(), noise(size))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trip, range(1, 6 * MIB, MIB // 2)))
