"""Large uploads on a Unix socket, which leave grpcio out unless something goes wrong."""

import concurrent.futures
import contextlib
import signal
import tempfile

import numpy as np
import pytest
import tenside as ts
from client.checks import refused
from client.relay import Relay
from serving import serve

MIB = 1 << 20
ARRAY = np.frombuffer(np.random.default_rng(0).bytes(24 * MIB + 5), np.uint8)


@pytest.fixture
def path():
    # pytest's own folders can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/socket"


@contextlib.contextmanager
def session_at(address, timeout=120, token=""):
    with ts.connect(address, timeout=timeout, token=token) as client, client.session() as session:
        yield session


@pytest.fixture
def s(path):
    with serve(listen=[f"unix://{path}"]) as server, session_at(server.address) as session:
        yield session


def forbid_grpcio(session):
    session._core.caller.channel.upload = lambda *_, **__: pytest.fail("grpcio was used")


@pytest.mark.parametrize("checksum", [False, True])
def test_the_bytes_arrive_and_progress_counts_them(s, checksum):
    forbid_grpcio(s)
    reports = []
    x = s.upload(ARRAY, "x", checksum=checksum, progress=lambda *report: reports.append(report))
    assert x.name == "x" and np.array_equal(s["x"].numpy(), ARRAY)
    assert len(reports) == 25 and reports[-1] == (ARRAY.size, ARRAY.size)


def test_threads_upload_at_once(s):
    forbid_grpcio(s)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        uploaded = list(pool.map(s.upload, (ARRAY[skip:] for skip in range(4))))
    assert all(np.array_equal(x.numpy(), ARRAY[skip:]) for skip, x in enumerate(uploaded))


# With "Bearer ", these lengths lie on both sides of where HPACK takes another byte.
@pytest.mark.parametrize("length", [119, 120, 247, 248])
def test_the_token_goes_with_it(path, tmp_path, length):
    token = "t" * length
    (tmp_path / "tokens").write_text(f"writer write {token}\n")
    with (
        serve(f"--token-file={tmp_path / 'tokens'}", listen=[f"unix://{path}"]) as server,
        session_at(server.address, token=token) as s,
    ):
        forbid_grpcio(s)
        assert s.upload(ARRAY).shape == ARRAY.shape


def test_it_keeps_within_a_small_message_limit(path):
    with (
        serve(
            "--max-message-size=128KiB", "--chunk-size=10000", listen=[f"unix://{path}"]
        ) as server,
        session_at(server.address) as s,
    ):
        forbid_grpcio(s)
        assert np.array_equal(s.upload(ARRAY).numpy(), ARRAY)


def test_a_refusal_keeps_its_reason(s):
    s.upload(ARRAY[:1], "x")
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        s.upload(ARRAY, "x", if_version={"x": 0})
    with refused(ts.InvalidArgument, "LIMIT_EXCEEDED"):
        s.upload(ARRAY, "x" * 1000)
    assert s["x"].shape == (1,)


def test_a_progress_function_that_raises_stops_it(s):
    def stop(done, total):
        if done == total:
            raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        s.upload(ARRAY, "x", progress=stop)
    assert "x" not in s and s.info().memory_used_bytes < MIB


def test_a_server_with_no_room_for_another_connection_still_gets_it(path):
    with (
        serve("--max-connections=1", listen=[f"unix://{path}"]) as server,
        session_at(server.address) as s,
    ):
        assert np.array_equal(s.upload(ARRAY).numpy(), ARRAY)


def test_it_resumes_after_a_break(server, path):
    with contextlib.closing(Relay(server.address, path)) as relay, session_at(relay.address) as s:
        relay.cuts["up"].append(20 * MIB)
        x = s.upload(ARRAY, checksum=True)
        assert relay.connections == 2 and relay.cuts["up"] == []
        assert relay.passed["up"] < 36 * MIB  # From 0 it would be 44.
        assert np.array_equal(x.numpy(), ARRAY)


def test_the_timeout_ends_it_when_the_server_stands_still(path):
    with serve(listen=[f"unix://{path}"]) as server, session_at(server.address, timeout=2) as s:
        forbid_grpcio(s)
        try:
            with refused(ts.DeadlineExceeded, ""):
                s.upload(ARRAY, progress=lambda *_: server.process.send_signal(signal.SIGSTOP))
        finally:
            server.process.send_signal(signal.SIGCONT)
