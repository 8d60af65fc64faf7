"""A client's own programs and tables, which need no session and outlast a restart."""

import asyncio
import collections
import concurrent.futures
import contextlib
import tempfile
import time

import grpc
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from client.proxy import Lost, proxy_to
from serving import serve
from tiny_files import encoded, write_tokenizer

COLUMNS = {"vector": ("f32", [4]), "team": "i32"}
EYE = np.eye(4, dtype=np.float32)


@pytest.fixture(scope="module")
def server():
    with serve("--store=memory", "--max-message-size=128KiB") as running:
        yield running


@pytest.fixture(autouse=True)
def clean_up(client):
    yield
    client.release(prefix="shared/")


def filled(client):
    docs = client.create_table("shared/docs", columns=COLUMNS)
    docs.upsert(key=[0, 1, 2, 3], vector=EYE, team=[7, 8, 8, 9])
    return docs


def test_programs_and_tables_open_no_session(server, tmp_path):
    with proxy_to(server.address) as proxy, ts.connect(proxy.address) as client:
        filled(client).delete([3])
        docs = client.get_table("shared/docs")
        wanted = (docs["team"] == 8) & ~ts.isin(docs["key"], [1])
        assert (len(docs), docs.count(wanted), docs.get([2])["team"].tolist()) == (3, 1, [8])
        assert docs.search("vector", EYE[1], where=wanted).keys.tolist() == [2]

        client.program(lambda q: docs.search("vector", q, k=1).keys, "shared/nearest")
        nearest = client.get_program("shared/nearest")
        assert nearest(EYE[:2]).tolist() == [[0], [1]]
        assert nearest(EYE[2], keep={0: "shared/kept"}).numpy().tolist() == [2]
        assert client.program(lambda x: x + client["shared/kept"], "shared/add")(1).item() == 3

        tokenizer = client.import_tokenizer(write_tokenizer(tmp_path), "shared/tok")
        assert_same(tokenizer(["the ferry"])["input_ids"], encoded(["the ferry"])[0])
        assert client.release(nearest) == 1 and "shared/nearest" not in client
        assert "CreateSession" not in proxy.headers


def test_what_needs_a_session_says_so(client):
    docs = filled(client)
    double = client.program(lambda x: x * 2, "shared/double")
    for use in (
        lambda: client.program(lambda x: x),
        lambda: client.create_table("private"),
        lambda: client.import_model("model.onnx"),
        lambda: double(1, keep={0: None}),
        lambda: double(normal(1 << 15), keep={0: "private"}),
        lambda: ts.sum(docs["team"]),
    ):
        with refused(ts.InvalidArgument, "SESSION_REQUIRED", r"client\.session\(\)"):
            use()
    with client.session() as s:
        assert ts.sum(docs["team"]).item() == 32
        assert s.program(lambda x: double(x) + docs.count())(1) == 6


def test_what_fits_no_message_goes_through_a_session_that_is_closed_at_once(client):
    rows = normal(10_000, 4)
    docs = client.create_table("shared/docs", columns={"vector": ("f32", [4])})
    docs.upsert(key=np.arange(len(rows)), vector=rows)
    assert_same(docs.get(np.arange(len(rows)))["vector"], rows)
    assert_same(docs["vector"].numpy(), rows)
    assert (docs["key"] > 5).shape == (len(rows),) and "9999" in repr(docs["key"])

    both = client.program(lambda x: (x * 2, x[0]), "shared/both")
    doubled, first = both(rows, keep={1: "shared/first"})
    assert_same([doubled, first], [rows * 2, rows[0]])
    assert list(both.dry_run(rows).tensors["result0"].shape) == [len(rows), 4]
    assert both.time_steps(EYE)[0].op == "multiply"
    assert client.info().session_count == 0


class Losing:
    """Counts a proxy's answers, and loses the next `count` of one method."""

    def __init__(self, method, count=1, reason=""):
        self.reason = reason
        self.method = method
        self.count = count
        self.answers = collections.Counter()

    def __call__(self, method, message):
        self.answers[method] += 1
        if method == self.method and self.answers[method] <= self.count:
            raise Lost(self.reason)
        return message


@pytest.fixture
def proxy(server):
    with proxy_to(server.address) as started:
        yield started


@pytest.fixture
def waiting(proxy):
    with ts.connect(proxy.address, wait=30) as connected:
        yield connected


def test_a_call_that_writes_nothing_is_repeated_if_its_answer_is_lost(proxy, waiting):
    docs = filled(waiting)
    count = waiting.program(lambda x: docs.count() + x, "shared/count")
    outer = waiting.program(lambda x: count(x) + count(x), "shared/outer")
    for method, call, want in [
        ("Run", lambda: docs.count(docs["team"] == 8), 2),
        ("Run", lambda: outer(1), 10),
        ("Run", lambda: outer(np.ones(1 << 14, np.int64))[-1], 10),
        ("GetTable", lambda: len(docs), 4),
        ("GetProgram", lambda: waiting.get_program("shared/count").name, "shared/count"),
        (
            "CreateTable",
            lambda: waiting.create_table(docs.name, columns=COLUMNS, exist_ok=True).name,
            docs.name,
        ),
    ]:
        proxy.on_answer = losing = Losing(method, 2)
        assert call() == want and losing.answers[method] >= 3


def test_a_write_is_never_repeated_if_its_answer_is_lost(proxy, waiting):
    docs = filled(waiting)
    inner = waiting.program(lambda key: docs.count() + key, "shared/inner")
    outer = waiting.program(lambda key: inner(key), "shared/outer")
    assert outer(1) == 5

    def remove(key):
        docs.delete(key)
        return key

    # `outer` keeps its version, and was last seen to write nothing.
    waiting.program(remove, "shared/inner")
    double = waiting.program(lambda x: x * 2, "shared/double")
    for method, write in [
        ("Run", lambda: docs.upsert(key=4, vector=EYE[0], team=1)),
        ("Run", lambda: docs.delete([0])),
        ("Run", lambda: outer(1)),
        ("Run", lambda: inner(2)),
        ("Run", lambda: docs.delete(np.full(1 << 14, 3))),
        ("Run", lambda: double(1, keep={0: "shared/x"}, if_version={"shared/x": 0})),
        ("RegisterProgram", lambda: waiting.program(lambda x: x, "shared/new")),
        ("CreateTable", lambda: waiting.create_table("shared/other", replace=True)),
        ("Release", lambda: waiting.release("shared/other")),
        ("Release", lambda: waiting.release(prefix="shared/ne")),
    ]:
        proxy.on_answer = losing = Losing(method)
        with refused(ts.Unavailable, ""):
            write()
        assert losing.answers[method] == 1
    assert docs["key"].numpy().tolist() == [4]


def test_a_write_with_a_version_is_repeated_but_never_reported_as_aborted(proxy, waiting):
    docs = filled(waiting)
    version = docs.version
    proxy.on_answer = Losing("Run")
    with refused(ts.Unavailable, ""):
        docs.delete([0], if_version=version)
    assert len(docs) == 3

    # The server gets an empty run in place of the first attempt.
    version = docs.version
    proxy.on_answer = losing = Losing("Run")
    proxy.on_request = lambda method, run: run if method != "Run" or losing.answers["Run"] else b""
    assert docs.delete([1], if_version=version) == docs.version and len(docs) == 2


def test_a_program_that_wrote_is_not_run_again_for_results_that_were_lost(proxy, waiting):
    docs = filled(waiting)

    def remove(key):
        docs.delete(key)
        return ts.zeros(1 << 16)

    program = waiting.program(remove, "shared/remove")

    def restart_after_the_run(method, message):
        if method == "Download":
            raise Lost("SESSION_LOST", grpc.StatusCode.NOT_FOUND)
        return losing(method, message)

    losing = Losing(None)
    proxy.on_answer = restart_after_the_run
    with refused(ts.Unavailable, "", "results were lost"):
        program([0])
    assert losing.answers["Run"] == 1 and len(docs) == 3


def test_the_servers_reason_decides_whether_a_call_is_repeated(proxy, waiting):
    docs = filled(waiting)
    for reason, reads, writes in [
        ("DRAINING", 2, 2),
        ("STORE_UNAVAILABLE", 2, 1),
        ("REPLICA_UNREACHABLE", 2, 1),
        ("DEVICE_LOST", 1, 1),
    ]:
        for call, attempts in [(docs.count, reads), (lambda: docs.delete([0]), writes)]:
            proxy.on_answer = losing = Losing("Run", reason=reason)
            with refused(ts.Unavailable, reason) if attempts == 1 else contextlib.nullcontext():
                call()
            assert losing.answers["Run"] == attempts


def test_without_wait_nothing_is_repeated(proxy):
    with ts.connect(proxy.address) as client:
        docs = filled(client)
        proxy.on_answer = Losing("Run")
        with refused(ts.Unavailable, ""):
            docs.count()


@pytest.fixture
def restartable(tmp_path):
    """Gives an address, and a function that starts a server there, always on the same store."""
    with contextlib.ExitStack() as servers:
        folder = servers.enter_context(tempfile.TemporaryDirectory())
        address = f"unix://{folder}/tenside.sock"
        # An old gRPC reads nothing while it is idle, so the server would wait for it.
        flags = [f"--store={tmp_path}", "--shutdown-grace=200ms"]
        yield address, lambda: servers.enter_context(serve(*flags, listen=[address]))


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_reads_and_writes_outlast_a_restart(restartable, signal):
    address, start = restartable
    process = start().process
    with (
        ts.connect(address, wait=20) as client,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        docs = filled(client)
        team_of = client.program(lambda key: docs.get(key)["team"], "shared/team_of")
        session = client.session()

        async def from_a_task():
            async with ts.aio.connect(address, wait=20) as other:
                program = await other.get_program("shared/team_of")
                connected.set_result(None)
                await asyncio.wrap_future(stopped)
                return await program(1)

        connected = concurrent.futures.Future()
        stopped = concurrent.futures.Future()
        calls = [pool.submit(asyncio.run, from_a_task())]
        connected.result(30)
        getattr(process, signal)()
        process.wait(30)
        stopped.set_result(None)
        calls.append(pool.submit(team_of, 0))
        write = pool.submit(docs.upsert, key=9, vector=EYE[0], team=1)
        time.sleep(0.2)
        assert not any(call.done() for call in [*calls, write])
        process = start().process
        assert [call.result(30) for call in calls] == [8, 7] and write.result(30)
        with refused(ts.NotFound, "SESSION_LOST"):
            session.info()

        # An idle client has not noticed this restart when it writes.
        getattr(process, signal)()
        process.wait(30)
        start()
        docs.delete([0])
        assert docs["key"].numpy().tolist() == [1, 2, 3, 9]


def test_the_wait_ends(restartable):
    address, start = restartable
    process = start().process
    with ts.connect(address) as client, ts.connect(address, wait=0.5) as waiting:
        docs = filled(waiting)
        process.kill()
        process.wait()
        for call in (docs.count, lambda: docs.delete([0]), client.info):
            with refused(ts.Unavailable, ""):
                call()
