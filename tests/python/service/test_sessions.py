"""A session is a namespace with a lease, a memory limit and a default device."""

import datetime
import time

import numpy as np
import pytest
from service.in_flight import OpenRunStream, OpenUpload, start_long_matmul
from service.observing import MIB, eventually, names, server_bytes, session_count
from wire import Caller, connect, refused, step

LEASE = datetime.timedelta(seconds=1)
X = np.arange(6, dtype=np.float32)


def test_a_session_takes_the_servers_defaults(session):
    info, opened = session.call("GetServerInfo"), session.call("GetSession").session
    assert opened.id == session.session_id
    assert opened.ttl == info.limits.default_ttl
    assert opened.memory_limit_bytes == info.limits.session_memory_limit_bytes
    assert opened.device == info.default_device == "cpu"
    assert opened.name_count == 0


def test_a_session_reports_what_it_was_given_and_holds(caller):
    with caller.session(ttl={"seconds": 42}, memory_limit_bytes=8 * MIB, device="cpu") as session:
        session.upload("a", np.zeros(MIB, np.uint8))
        session.upload("b", X)
        opened = session.call("GetSession").session
    assert (opened.ttl.seconds, opened.memory_limit_bytes, opened.name_count) == (42, 8 * MIB, 2)
    assert MIB < opened.memory_used_bytes < 1.1 * MIB


def test_a_client_cannot_raise_the_memory_limit(start):
    caller = start("--session-memory-limit=1MiB")
    assert caller.call("CreateSession", memory_limit_bytes=MIB).session.memory_limit_bytes == MIB
    with refused("LIMIT_EXCEEDED"):
        caller.call("CreateSession", memory_limit_bytes=MIB + 1)


@pytest.mark.parametrize("ttl", [{"seconds": -1}, {"nanos": -1}])
def test_a_negative_lease_is_refused(caller, ttl):
    with refused("INVALID_REQUEST"):
        caller.call("CreateSession", ttl=ttl)


def test_an_unknown_default_device_is_refused(caller):
    with refused("INVALID_DEVICE", naming="abacus"):
        caller.call("CreateSession", device="abacus")


def test_ids_start_with_the_replica_and_have_room_for_128_random_bits(start):
    caller = start("--replica=east-1")
    assert caller.call("GetServerInfo").replica == "east-1"
    ids = [caller.call("CreateSession").session.id.split(".", 1) for _ in range(300)]
    assert {replica for replica, _ in ids} == {"east-1"}
    columns = zip(*(opaque for _, opaque in ids), strict=True)
    assert sum(np.log2(len(set(column))) for column in columns) >= 127


def test_sessions_do_not_see_each_others_names(caller):
    with caller.session() as one, caller.session() as other:
        one.upload("x", X)
        with refused("NAME_NOT_FOUND", "NOT_FOUND"):
            other.call("GetTensor", name="x")
        other.upload("x", -X)
        np.testing.assert_array_equal(one.download("x"), X)


def test_a_session_outlives_its_connection(start, tmp_path):
    over_tcp = start(listen=["127.0.0.1:0", f"unix://{tmp_path}/s"])
    with connect(over_tcp.server.addresses[1]) as first:
        session_id = first.call("CreateSession").session.id
        Caller(first.channel, session_id).upload("x", X)
    np.testing.assert_array_equal(Caller(over_tcp.channel, session_id).download("x"), X)


def test_a_lease_that_runs_out_frees_the_session(alone):
    with alone.session(ttl=LEASE) as session:
        session.upload("x", np.zeros(MIB, np.uint8))
        eventually(lambda: session_count(alone) == 0 and server_bytes(alone) == 0)
        with refused("SESSION_EXPIRED", "NOT_FOUND"):
            session.call("GetTensor", name="x")


def for_two_leases():
    """Yields at short intervals."""
    for turn in range(20):
        time.sleep(LEASE.total_seconds() / 10)
        yield turn


def test_calls_stream_requests_and_chunks_each_renew_the_lease(caller):
    with (
        caller.session(ttl=LEASE) as calling,
        caller.session(ttl=LEASE) as streaming,
        caller.session(ttl=LEASE) as uploading,
    ):
        stream, upload = OpenRunStream(streaming), OpenUpload(uploading, "x", 20)
        for turn in for_two_leases():
            calling.call("List")
            stream.send().receive()
            upload.send(chunk=bytes([turn]))
        upload.finish()
        assert stream.finish() == []
        assert uploading.download("x").tolist() == list(range(20))


def test_running_work_renews_the_lease(alone):
    with alone.session(ttl=LEASE) as session:
        running = start_long_matmul(session)
        time.sleep(2 * LEASE.total_seconds())
        assert not running.done()
        assert session.call("GetSession").session.id == session.session_id


def test_an_idle_stream_does_not_renew_the_lease(alone):
    with alone.session(ttl=LEASE) as session:
        stream = OpenRunStream(session)
        stream.send().receive()
        upload = OpenUpload(session, "x", MIB).send(chunk=b"1")
        with refused("SESSION_EXPIRED", "NOT_FOUND"):
            upload.outcome()
        with refused("SESSION_EXPIRED", "NOT_FOUND"):
            stream.receive()
        eventually(lambda: session_count(alone) == 0 and server_bytes(alone) == 0)


def test_a_download_that_nobody_reads_does_not_renew_the_lease(alone):
    with alone.session(ttl=LEASE) as session:
        session.run([step("create", "x", dtype="u8", shape=[256 * MIB], fill=1)], keep={"x": "x"})
        download = session.call("Download", name="x")
        next(download)
        eventually(lambda: session_count(alone) == 0)
        with refused("SESSION_EXPIRED", "NOT_FOUND"):
            for _ in download:
                pass


@pytest.mark.parametrize("method", ["GetSession", "CloseSession", "List", "Run", "Release"])
def test_a_closed_session_says_so(session, method):
    session.call("CloseSession")
    with refused("SESSION_CLOSED", "NOT_FOUND"):
        session.call(method)


def test_closing_a_session_ends_its_streams(alone):
    with alone.session() as session:
        session.run([step("create", "x", dtype="u8", shape=[256 * MIB], fill=1)], keep={"x": "x"})
        stream, download = OpenRunStream(session), session.call("Download", name="x")
        upload = OpenUpload(session, "y", MIB, upload_id="u").send(chunk=b"1")
        stream.send().receive()
        next(download)
    for pending in (stream.receive, upload.outcome, lambda: sum(1 for _ in download)):
        with refused("SESSION_CLOSED", "NOT_FOUND"):
            pending()
    eventually(lambda: server_bytes(alone) == 0)


@pytest.mark.parametrize("header", ["nonsense", "a.b", ".", "x" * 4000])
def test_a_header_that_is_no_session_id_says_so(caller, header):
    with refused("SESSION_NOT_FOUND", "NOT_FOUND"):
        Caller(caller.channel, header).call("GetSession")


def test_a_session_from_before_a_restart_is_lost(start):
    before = start("--replica=a")
    session_id = before.call("CreateSession").session.id
    before.server.process.kill()
    with refused("SESSION_LOST", "NOT_FOUND"):
        Caller(start("--replica=a").channel, session_id).call("GetSession")


def test_another_replicas_session_says_where_it_lives(start):
    session_id = start("--replica=east").call("CreateSession").session.id
    with refused("SESSION_ON_OTHER_REPLICA", "NOT_FOUND", naming="east"):
        Caller(start("--replica=west").channel, session_id).call("GetSession")


@pytest.mark.parametrize("method", ["GetSession", "CloseSession"])
def test_asking_about_a_session_needs_one(caller, method):
    with refused("SESSION_REQUIRED"):
        caller.call(method)


def test_a_call_without_a_session_computes_on_its_inputs(caller):
    [y] = caller.fetch([step("add", "y", a="x", b="x")], {"x": X})
    np.testing.assert_array_equal(y, 2 * X)


@pytest.mark.parametrize("name", ["x", "", "shared"])
def test_a_call_without_a_session_cannot_bind_and_is_told_how_to_get_one(alone, name):
    for bind in (
        lambda: alone.run(inputs={"x": X}, keep={"x": name}),
        lambda: alone.call("Create", name=name, dtype="DTYPE_F32", fill=1),
        lambda: alone.upload(name, X),
        lambda: alone.call("RegisterProgram", name=name, parameters=["x"], results=["x"]),
    ):
        with refused("SESSION_REQUIRED", naming="CreateSession"):
            bind()
    assert names(alone) == {}
