"""Three replicas behind the real HAProxy, each configured by the chart."""

import contextlib
import io
import time

import grpc
import numpy as np
import pytest
from deploy.local_pool import LocalPool
from deploy.programs import output, wait_for
from service.in_flight import OpenRunStream, OpenUpload
from service.observing import MIB, PATIENCE, session_bytes
from tenside.v1 import service_pb2
from wire import Caller, connect, reason_of, refused, step

from deploy import manifests

pytestmark = pytest.mark.ci

OPEN = {"image": "example.com/tenside:0.1.0", "allowUnauthenticated": True}
FIRST, SECOND, THIRD, FOURTH = (f"{manifests.RELEASE}-{ordinal}" for ordinal in range(4))


@pytest.fixture
def start_pool(tmp_path):
    with contextlib.ExitStack() as stack:

        def start_pool(values, **sources):
            pool = stack.enter_context(LocalPool(tmp_path, values, sources))
            pool.start()
            return pool

        yield start_pool


@pytest.fixture
def pool(start_pool):
    return start_pool(OPEN)


@pytest.fixture
def client(pool):
    """One connection to the proxy, which every session of a test shares."""
    with connect(pool.address) as client:
        yield client


def replica_of(session):
    return session.session_id.split(".")[0]


def own_tensor(session):
    return np.frombuffer(session.session_id.encode(), np.uint8)


def open_sessions(client, count=12):
    """Sessions that each hold a tensor of their own, by replica."""
    sessions = {}
    for _ in range(count):
        session = Caller(client.channel, client.call("CreateSession").session.id)
        session.upload("own", own_tensor(session))
        sessions.setdefault(replica_of(session), []).append(session)
    return sessions


def assert_served(*groups):
    for group in groups:
        for session in group:
            np.testing.assert_array_equal(session.download("own"), own_tensor(session))


def assert_sessionless_calls_work(client, count=12):
    for number in range(count):
        x = np.full((2, 2), number, np.float32)
        [product] = client.fetch([step("matmul", "y", a="x", b="x")], {"x": x})
        np.testing.assert_array_equal(product, x @ x)


def failure_of(session):
    with pytest.raises(grpc.RpcError) as caught:
        session.call("GetSession")
    return reason_of(caught.value)


def test_sessions_stay_on_their_replica_when_one_is_added(pool, client):
    old = open_sessions(client)
    assert old.keys() == {FIRST, SECOND, THIRD}

    pool.start_replica(FOURTH)
    pool.wait_until_balancing([FIRST, SECOND, THIRD, FOURTH])
    new = open_sessions(client)
    assert new.keys() == {FIRST, SECOND, THIRD, FOURTH}
    assert_served(*old.values(), *new.values())


def test_a_killed_replica_takes_only_its_own_sessions(pool, client):
    sessions = open_sessions(client)
    lost = sessions.pop(SECOND)[0]
    stream = OpenRunStream(lost)
    stream.send().receive()

    pool.replicas[SECOND].process.kill()
    pool.replicas[SECOND].process.wait()
    # At once, before a health check need have noticed.
    assert_sessionless_calls_work(client)
    assert_served(*sessions.values())
    assert open_sessions(client).keys() == {FIRST, THIRD}
    with refused("REPLICA_UNREACHABLE", "UNAVAILABLE", naming="its replica has stopped"):
        lost.call("GetSession")
    with refused("REPLICA_UNREACHABLE", "UNAVAILABLE"):
        lost.upload("more", np.zeros(1 << 20, np.float32))
    with pytest.raises(grpc.RpcError) as broken:
        stream.finish()
    # Once an answer has begun, HAProxy can only reset the stream.
    assert broken.value.code().name == "CANCELLED"

    pool.start_replica(SECOND)
    wait_for(lambda: failure_of(lost) != "REPLICA_UNREACHABLE", "the replica's new address")
    with refused("SESSION_LOST", "NOT_FOUND"):
        lost.call("GetSession")
    pool.wait_until_balancing([FIRST, SECOND, THIRD])
    assert SECOND in open_sessions(client)

    log = pool.proxy.log.read_text()
    assert "GetSession" in log
    assert lost.session_id.split(".")[1] not in log


def test_a_draining_replica_takes_no_new_session_and_serves_its_own(pool, client):
    own = open_sessions(client)[SECOND]
    draining = pool.replicas[SECOND]
    draining.process.terminate()
    pool.wait_until_balancing([FIRST, THIRD])

    assert not draining.passes("readiness")
    assert draining.passes("liveness")
    assert open_sessions(client).keys() == {FIRST, THIRD}
    with connect(pool.address) as later:
        assert_served(own, [Caller(later.channel, session.session_id) for session in own])

    for session in own:
        session.call("CloseSession")
    assert draining.process.wait(20) == 0


def test_the_proxy_stays_ready_for_sessions_until_the_grace_ends(start_pool):
    pool = start_pool(OPEN | {"replicas": 1, "graceSeconds": 4})
    with connect(pool.address) as client:
        [own] = open_sessions(client, 1).values()
        signalled = time.monotonic()
        pool.replicas[FIRST].process.terminate()
        pool.wait_until_balancing([])

        assert_served(own)
        assert pool.proxy.passes("readiness")
        with refused("REPLICA_UNREACHABLE", "UNAVAILABLE"):
            client.call("CreateSession")

        assert pool.replicas[FIRST].process.wait(20) == 0
        assert time.monotonic() - signalled >= 4
        assert failure_of(own[0]) == "REPLICA_UNREACHABLE"


def test_the_servers_refusals_come_through(pool, client):
    with refused("SESSION_NOT_FOUND", "NOT_FOUND"):
        Caller(client.channel, "ready").call("GetSession")
    [[session]] = open_sessions(client, 1).values()
    with refused("SESSION_ON_OTHER_REPLICA", "NOT_FOUND"):
        Caller(client.channel, "other-" + session.session_id).call("GetSession")
    for caller in (client, session):
        with refused("NO_STORE", "FAILED_PRECONDITION"):
            caller.upload("shared/weights", np.ones(4, np.float32))


def test_refusals_and_cancels_of_uploads_come_through(pool, client):
    with client.session(memory_limit_bytes=8 * MIB) as session:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.upload("large", np.zeros(16 * MIB, np.uint8))

        upload = OpenUpload(session, "never", 4 * MIB)
        wait_for(lambda: session_bytes(session) >= 4 * MIB, "the upload's reservation")
        upload.cancel()
        wait_for(lambda: session_bytes(session) < MIB, "the cancel to reach the replica")


def test_a_download_that_nobody_reads_holds_up_no_other_call(pool, client):
    [[session]] = open_sessions(client, 1).values()
    large = np.arange(8 * MIB, dtype=np.int32)
    session.upload("large", large)
    download = session.call("Download", name="large")
    next(download)
    for _ in range(10):
        time.sleep(0.1)
        request = service_pb2.GetSessionRequest()
        session.stub.GetSession(request, metadata=session.metadata, timeout=PATIENCE)
    assert b"".join(message.chunk for message in download) == large.tobytes()


def certificate(folder, name):
    """The files of a TLS Secret whose certificate is its own authority."""
    key, crt = folder / "tls.key", folder / "tls.crt"
    output(
        *("openssl", "req", "-x509", "-nodes", "-days", "1", "-keyout", key, "-out", crt),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=test"),
        *("-addext", f"subjectAltName=DNS:{name}"),
    )
    return {"tls.key": key.read_bytes(), "tls.crt": crt.read_bytes(), "ca.crt": crt.read_bytes()}


@contextlib.contextmanager
def connect_securely(pool, tls, name):
    credentials = grpc.ssl_channel_credentials(tls["ca.crt"])
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(pool.address, credentials, options) as channel:
        yield Caller(channel)


def test_tls_tokens_volumes_preload_and_flags_take_effect(start_pool, tmp_path):
    name = f"{manifests.RELEASE}.{manifests.NAMESPACE}.svc"
    tls, token = certificate(tmp_path, name), "a-token-for-this-test"
    docs, file = np.arange(6, dtype=np.float32).reshape(2, 3), io.BytesIO()
    np.save(file, docs)
    pool = start_pool(
        manifests.FULL_VALUES,
        tls=tls,
        tokens={"tokens": f"tester write {token}\n"},
        models={"docs.npy": file.getvalue()},
    )

    with connect_securely(pool, tls, name) as client:
        with pytest.raises(grpc.RpcError) as caught:
            client.call("CreateSession")
        assert caught.value.code().name == "UNAUTHENTICATED"

        client.metadata.append(("authorization", f"Bearer {token}"))
        assert client.call("GetServerInfo").limits.max_names == 2_000_000
        replicas = set()
        for _ in range(6):
            with client.session() as session:
                session.metadata += client.metadata
                np.testing.assert_array_equal(session.download("shared/docs"), docs)
                replicas.add(replica_of(session))
        assert replicas == {FIRST, SECOND, THIRD}


def test_the_proxy_checks_a_replicas_certificate(start_pool, tmp_path):
    tls = certificate(tmp_path, "other.test")
    pool = start_pool(OPEN | {"replicas": 1, "tlsSecret": "tls"}, tls=tls)
    with (
        connect_securely(pool, tls, "other.test") as client,
        refused("REPLICA_UNREACHABLE", "UNAVAILABLE"),
    ):
        client.call("GetServerInfo")
