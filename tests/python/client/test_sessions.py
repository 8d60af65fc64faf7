"""Connections, sessions, names, garbage and errors."""

import concurrent.futures
import copy
import gc
import pickle
import tempfile
import time

import grpc
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, eventually, normal, refused
from serving import serve
from tenside import _connection, _lease

MIB = 1 << 20


@pytest.fixture
def without_cycle_collection():
    """Dropping the last reference must be enough."""
    gc.disable()
    yield
    gc.enable()


def test_the_client_is_released_with_the_server(client):
    info = client.info()
    assert (info.version, info.api_revision) == (ts.__version__, _connection.REVISION)


def test_a_unix_socket_works_and_a_server_that_is_gone_is_unavailable():
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix://{folder}/tenside.sock"
        with serve(listen=[address]), ts.connect(address) as client, client.session() as s:
            assert_same(s.upload(normal(3)), normal(3))
        with refused(ts.Unavailable, ""):
            ts.connect(address)


def test_an_address_never_stands_for_a_port_that_it_does_not_give():
    given = ["host:65535", "http://[::1]:7", "https://host:7", "https://host", "https://[::1]"]
    want = ["host:65535", "[::1]:7", "host:7", "host:443", "[::1]:443"]
    assert [_connection._target(address) for address in given] == want
    for address in ("host:65536", "https://host:65536", "host:", "host", "http://host", "50051"):
        with refused(ts.InvalidArgument, "INVALID_REQUEST"):
            _connection._target(address)


def test_connect_can_wait_for_a_server_that_is_starting():
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        address = f"unix://{folder}/tenside.sock"
        connecting = pool.submit(ts.connect, address, wait=60)
        time.sleep(0.2)
        with serve(listen=[address]), connecting.result() as client:
            assert client.info().default_device == "cpu"


def test_every_kind_of_call_states_the_revision_that_it_needs(s, monkeypatch):
    x = s.upload(normal(2))
    monkeypatch.setattr(_connection, "REVISION", 1000)
    for call in (lambda: x + 1, x.numpy, lambda: s.upload(normal(2))):
        with refused(ts.Unimplemented, "REVISION_TOO_NEW"):
            call()


def test_a_session_has_the_settings_that_it_asked_for(client):
    with client.session(device="cpu", ttl=90, memory_limit=MIB) as s:
        info = s.info()
        assert (info.id, info.ttl.seconds, info.memory_limit_bytes) == (s.id, 90, MIB)
        assert s.id not in repr(s)
    with refused(ts.NotFound, "SESSION_CLOSED"):
        s.info()
    with refused(ts.InvalidArgument, "INVALID_DEVICE"):
        client.session(device="abacus")


def test_an_idle_session_outlives_its_lease_until_python_drops_it():
    with serve() as server, ts.connect(server.address) as client:
        x = client.session(ttl=1.5).upload(normal(2))
        time.sleep(3.5)
        assert_same(x, normal(2))
        del x
        eventually(lambda: client.info().session_count == 0)


def test_closing_a_client_closes_its_sessions():
    with serve() as server, ts.connect(server.address) as watcher:
        with ts.connect(server.address) as client:
            x = client.session().upload(normal(2), "x")
            assert watcher.info().session_count == 1
        assert watcher.info().session_count == 0
        assert repr(x) == "<tenside.Tensor 'x', out of reach>"
        for use in (x.numpy, lambda: x + 1, client.info):
            with refused(ts.Cancelled, "", "closed"):
                use()


def test_a_tensor_with_a_chosen_name_follows_it(s):
    x = s.upload(normal(2), "x")
    before = ts.asarray(x)
    s["x"] = np.int32([[1, 2, 3]])
    assert repr(x) == "Tensor([[1, 2, 3]], dtype='i32', device='cpu', name='x')"
    assert_same([x + 1, before], [np.int32([[2, 3, 4]]), normal(2)])
    del s["x"]
    for use in (lambda: x.shape, x.numpy, lambda: x + 1, lambda: s["x"]):
        with refused(ts.NotFound, "NAME_NOT_FOUND"):
            use()


def test_bind_swaps_names_at_once_and_only_at_the_version_given(s):
    a, b = s.upload([1], "a"), s.upload([2], "b")
    version = a.handle.version
    s.bind({"a": b, "b": a, "c": a}, if_version={"a": version})
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        s.bind({"a": b}, if_version={"a": version})
    assert [s[name].item() for name in "abc"] == [2, 1, 1]


def test_list_pages_through_tensors_and_programs_and_release_drops_them(s):
    x = s.upload([1])
    names = [f"n/{at:04}" for at in range(1100)]
    s.bind(dict.fromkeys(names[:7] + names[8:], x))
    program = s.program(lambda x: x + 1, names[7])
    assert [handle.name for handle in s.list("n/")] == names
    assert names[7] in s and "n/" not in s
    assert s.release(program, s[names[0]], names[1], "unknown") == 3
    assert s.release(prefix="n/") == 1097
    assert [handle.name for handle in s.list()] == [x.name]


def test_only_shared_tensors_cross_sessions(client, s):
    with client.session() as other:
        private, shared = other.upload([1], "x"), other.upload([2], "shared/crossing")
        mine = s.upload([10], "x")
        assert (shared + mine).item() == 12
        with refused(ts.InvalidArgument, "INVALID_NAME", "another session"):
            mine + private
    assert s["shared/crossing"].item() == 2
    s.release("shared/crossing")


@pytest.mark.usefixtures("without_cycle_collection")
def test_a_dropped_tensor_goes_with_the_next_call(client, runs, monkeypatch):
    monkeypatch.setattr(_lease, "_RELEASE_INTERVAL_SECONDS", 1000)
    with client.session(ttl=3600) as s:
        x = s.upload(normal(2))
        y = x[0] + 1
        names = {x.name, y.name}
        del x, y
        assert names <= set((ts.zeros(1), runs[-1].discard)[1])
        assert s.list("%") == []


@pytest.mark.usefixtures("without_cycle_collection")
def test_a_dropped_tensor_goes_when_the_session_is_idle():
    with serve() as server, ts.connect(server.address) as client, client.session():
        x = ts.ones(4 * MIB)
        twin = copy.copy(x)
        del x
        time.sleep(0.6)
        assert twin[-1].item() == 1 and client.info().memory_used_bytes >= 16 * MIB
        del twin
        eventually(lambda: client.info().memory_used_bytes < MIB)


@pytest.mark.usefixtures("without_cycle_collection")
def test_a_loop_needs_no_more_memory_than_one_turn(client):
    with client.session(memory_limit=11 * MIB) as s:
        x = ts.zeros(MIB)
        for _ in range(50):
            x = x + 1
            s.upload(np.zeros(MIB, np.float32))
        assert x[0].item() == 50


def test_threads_share_a_session(s):
    w = s.upload(normal(8, 8))
    program = s.program(lambda x: x @ w)

    def work(seed):
        for turn in range(10):
            a = normal(4, 8, seed=100 * seed + turn)
            traced = s.program(lambda x, a=a: x + a)
            want = a @ normal(8, 8)
            assert_same([s.upload(a) @ w, program(a), traced(a)], [want, want, 2 * a])

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert {handle.name for handle in s.list("%")} == {w.name, program.name}


def test_an_error_has_its_code_reason_and_message_even_after_pickling(s):
    with pytest.raises(ts.Error) as caught:
        s.upload(normal(2, 3)) @ normal(4, 5)
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is ts.InvalidArgument
    assert (error.code, error.reason) == (grpc.StatusCode.INVALID_ARGUMENT, "INVALID_SHAPE")
    assert str(error).startswith("step 0 (matmul): a is f32[2,3] and b is f32[4,5]")


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_what_holds_a_connection_says_why_it_cannot_be_pickled(client, s, duplicate):
    x = s.upload(normal(2))
    for holder in (client, s, x, s.upload(normal(2), "w"), s.program(lambda a: a + x)):
        with pytest.raises(TypeError, match="holds a connection"):
            duplicate(holder)
    assert_same([x], [normal(2)])


def test_an_overloaded_server_says_how_long_to_wait():
    with serve("--max-sessions=1") as server, ts.connect(server.address) as client:
        with client.session(), refused(ts.ResourceExhausted, "TOO_MANY_SESSIONS") as caught:
            client.session()
        assert caught.value.retry_after > 0
