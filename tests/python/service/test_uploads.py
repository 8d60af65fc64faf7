"""An upload binds its name only when every byte has come, and can be resumed."""

import hashlib

import grpc
import numpy as np
import pytest
from service.in_flight import OpenUpload
from service.observing import MIB, detail, eventually, names, server_bytes, session_bytes
from tenside.v1 import service_pb2
from wire import reason_of, refused

DATA = np.random.default_rng(0).bytes(MIB)
SIZE, HALF = len(DATA), len(DATA) // 2 + 3
SHA256 = hashlib.sha256(DATA).hexdigest()
WRONG_SHA256 = hashlib.sha256(b"other").hexdigest()
HEADER = {"header": {"name": "x", "dtype": "DTYPE_U8", "shape": [SIZE]}}


def send(caller, *parts):
    requests = (service_pb2.UploadRequest(**part) for part in parts)
    return caller.stub.Upload(requests, metadata=caller.metadata).tensor


def header(**fields):
    return {"header": HEADER["header"] | fields}


def offset_of(caller, upload_id="u"):
    try:
        return caller.call("GetUpload", upload_id=upload_id).offset
    except grpc.RpcError as error:
        if reason_of(error) != "UPLOAD_NOT_FOUND":
            raise
        return None


def half_upload(caller, name="x", **fields):
    """A resumable upload, still open, whose first HALF bytes the server has."""
    upload = OpenUpload(caller, name, SIZE, upload_id="u", **fields).send(chunk=DATA[:HALF])
    eventually(lambda: offset_of(caller) == HALF)
    return upload


def test_chunks_may_be_of_any_size_and_cut_elements(session):
    cuts = [0, 0, 1, 4, 9, 9, 70_001, SIZE]
    chunks = [{"chunk": DATA[cuts[i] : cuts[i + 1]]} for i in range(len(cuts) - 1)]
    handle = send(session, header(name="", dtype="DTYPE_I64", shape=[2, SIZE // 16]), *chunks)
    assert (handle.shape, handle.size_bytes) == ([2, SIZE // 16], SIZE)
    assert session.download(handle.name).tobytes() == DATA


def test_an_empty_tensor_needs_only_its_header(session):
    assert send(session, header(shape=[3, 0])).shape == [3, 0]


def test_a_checksum_covers_the_bytes_as_sent_even_where_bools_are_tidied(session):
    send(session, header(dtype="DTYPE_BOOL", sha256=SHA256), {"chunk": DATA})
    assert session.download("x").tobytes() == bytes(byte != 0 for byte in DATA)


@pytest.mark.parametrize("digest", [SHA256, SHA256.upper()])
def test_a_checksum_comes_first_or_last(session, digest):
    send(session, header(name="first", sha256=digest), {"chunk": DATA})
    send(session, header(name="last", checksum=True), {"chunk": DATA}, {"sha256": digest})
    assert session.download("first").tobytes() == session.download("last").tobytes() == DATA


ALL = {"chunk": DATA}
BROKEN = {
    "short": ([HEADER, {"chunk": DATA[:-1]}], "UPLOAD_INCOMPLETE"),
    "only a header": ([HEADER], "UPLOAD_INCOMPLETE"),
    "no promised checksum": ([header(checksum=True), ALL], "UPLOAD_INCOMPLETE"),
    "long": ([HEADER, {"chunk": DATA + b"!"}], "INVALID_DATA"),
    "a chunk after the last": ([HEADER, ALL, {"chunk": b"!"}], "INVALID_DATA"),
    "wrong checksum first": ([header(sha256=WRONG_SHA256), ALL], "CHECKSUM_MISMATCH"),
    "wrong checksum last": (
        [header(checksum=True), ALL, {"sha256": WRONG_SHA256}],
        "CHECKSUM_MISMATCH",
    ),
    "a checksum that is not hex": ([header(sha256="z" * 64), ALL], "INVALID_REQUEST"),
    "a checksum that was not promised": ([HEADER, ALL, {"sha256": SHA256}], "INVALID_REQUEST"),
    "no messages": ([], "INVALID_REQUEST"),
    "no header": ([ALL], "INVALID_REQUEST"),
    "two headers": ([HEADER, HEADER, ALL], "INVALID_REQUEST"),
    "an offset with no id": ([header(offset=1), {"chunk": DATA[1:]}], "INVALID_REQUEST"),
    "no dtype": ([header(dtype=0), ALL], "INVALID_DTYPE"),
    "a negative size": ([header(shape=[-1])], "INVALID_SHAPE"),
    "a size that overflows": ([header(shape=[2**32, 2**32])], "INVALID_SHAPE"),
}


@pytest.mark.parametrize(("parts", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_upload_leaves_the_old_tensor_and_holds_no_memory(session, parts, reason):
    old, used = session.upload("x", np.float32(1)), session_bytes(session)
    with refused(reason, "DATA_LOSS" if reason == "CHECKSUM_MISMATCH" else "INVALID_ARGUMENT"):
        send(session, *parts)
    assert session.call("GetTensor", name="x").tensor == old
    eventually(lambda: session_bytes(session) == used)


def test_a_cancelled_upload_binds_nothing_and_frees_its_reservation(session):
    empty = session_bytes(session)
    upload = OpenUpload(session, "x", SIZE).send(chunk=DATA[:HALF])
    eventually(lambda: session_bytes(session) >= SIZE)
    assert names(session, "x") == {}
    upload.cancel()
    eventually(lambda: session_bytes(session) == empty)
    assert names(session, "x") == {}


@pytest.mark.parametrize("checksum", [{}, {"sha256": SHA256}, {"checksum": True}], ids=str)
def test_a_broken_upload_resumes_at_the_offset_that_the_server_gives(session, checksum):
    half_upload(session, **checksum).cancel()
    progress = session.call("GetUpload", upload_id="u")
    assert (progress.offset, progress.size_bytes) == (HALF, SIZE)
    assert not progress.HasField("tensor")
    assert names(session, "x") == {}
    last = [{"sha256": SHA256}] if "checksum" in checksum else []
    send(session, header(upload_id="u", offset=HALF, **checksum), {"chunk": DATA[HALF:]}, *last)
    assert session.download("x").tobytes() == DATA


def test_a_checksum_covers_the_bytes_from_before_a_resume(session):
    rest = {"chunk": DATA[HALF:]}
    half_upload(session, checksum=True).cancel()
    digest = {"sha256": hashlib.sha256(DATA[HALF:]).hexdigest()}
    with refused("CHECKSUM_MISMATCH", "DATA_LOSS"):
        send(session, header(upload_id="u", offset=HALF, checksum=True), rest, digest)


def test_an_upload_resumes_without_a_session(alone):
    half_upload(alone, "shared/x").cancel()
    send(alone, header(name="shared/x", upload_id="u", offset=HALF), {"chunk": DATA[HALF:]})
    assert alone.download("shared/x").tobytes() == DATA


def test_a_finished_upload_gives_its_handle_to_a_client_that_lost_the_answer(session):
    handle = send(session, header(name="", upload_id="u"), ALL)
    progress = session.call("GetUpload", upload_id="u")
    assert (progress.offset, progress.size_bytes, progress.tensor) == (SIZE, SIZE, handle)
    session.call("Release", names=[handle.name])
    eventually(lambda: session_bytes(session) < SIZE)


@pytest.mark.parametrize("offset", [HALF - 1, HALF + 1, 2**64 - 1])
def test_a_resume_elsewhere_is_told_the_offset_and_loses_nothing(session, offset):
    half_upload(session).cancel()
    with refused("OFFSET_MISMATCH", "ABORTED") as caught:
        send(session, header(upload_id="u", offset=offset), {"chunk": b"!"})
    assert detail(caught.value).metadata["offset"] == str(HALF)
    assert offset_of(session) == HALF


def test_a_resume_must_repeat_the_header(session):
    half_upload(session).cancel()
    with refused("INVALID_REQUEST"):
        send(session, header(upload_id="u", offset=HALF, dtype="DTYPE_I8"), {"chunk": DATA[HALF:]})
    assert offset_of(session) == HALF


def test_a_resume_cuts_off_the_older_stream(session):
    older = half_upload(session)
    newer = OpenUpload(session, "x", SIZE, upload_id="u", offset=HALF)
    with refused("UPLOAD_SUPERSEDED", "ABORTED"):
        older.outcome()
    newer.send(chunk=DATA[HALF:]).finish()
    assert session.download("x").tobytes() == DATA


def test_offset_zero_starts_afresh_within_the_same_memory(caller):
    with caller.session(memory_limit_bytes=3 * SIZE // 2) as session:
        half_upload(session).cancel()
        send(session, header(upload_id="u"), {"chunk": DATA[::-1]})
        assert session.download("x").tobytes() == DATA[::-1]


def test_upload_ids_belong_to_their_session(caller, session):
    half_upload(session).cancel()
    with caller.session() as other:
        assert offset_of(other) is offset_of(caller) is None
        with refused("UPLOAD_NOT_FOUND", "NOT_FOUND"):
            send(other, header(upload_id="u", offset=HALF), {"chunk": DATA[HALF:]})


def test_a_partial_upload_holds_memory_until_it_expires(start):
    caller = start("--upload-ttl=1s")
    with caller.session() as session:
        empty = session_bytes(session)
        half_upload(session).cancel()
        assert session_bytes(session) >= SIZE
        eventually(lambda: session_bytes(session) == empty)
        assert offset_of(session) is None


def test_a_partial_upload_without_a_session_expires_too(start):
    caller = start("--upload-ttl=1s")
    half_upload(caller, "shared/x").cancel()
    assert server_bytes(caller) >= SIZE
    eventually(lambda: server_bytes(caller) == 0)


def test_a_partial_upload_goes_with_its_session(alone):
    with alone.session() as session:
        half_upload(session).cancel()
    eventually(lambda: server_bytes(alone) == 0)
