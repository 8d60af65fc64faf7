"""The client for asyncio: its calls, their cancellation, and that the loop goes on meanwhile."""

import asyncio
import functools
import inspect
import tempfile
import threading
import time

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from client.proxy import proxy_to
from serving import serve
from tenside import _arrays, _results
from tiny_files import encoded, write_tokenizer

MIB = 1 << 20
EYE = np.eye(4, dtype=np.float32)
COLUMNS = {"vector": ("f32", [4]), "team": "i32"}


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


async def eventually(condition):
    deadline = time.monotonic() + 10
    while not await condition():
        assert time.monotonic() < deadline, "it never came about"
        await asyncio.sleep(0.01)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory() as folder:
        listen = ["127.0.0.1:0", f"unix://{folder}/tenside.sock"]
        with serve("--store=memory", "--max-message-size=2MiB", listen=listen) as running:
            yield running


@pytest.fixture(autouse=True)
def clean_up(client):
    yield
    client.release(prefix="shared/")


@in_loop
async def test_programs(server, tmp_path):
    async with ts.aio.connect(server.address) as client:
        await client.program(lambda a, b: {"sum": a + b}, "shared/add")
        add = await client.get_program("shared/add")
        assert (add.parameters, add.results) == (("a", "b"), ("sum",))
        answers = await asyncio.gather(*(add(n, b=1) for n in range(100)))
        assert answers == [{"sum": n + 1} for n in range(100)]

        newer = await client.program(lambda a, b: (a - b)[5], "shared/add")
        assert await add.run(np.arange(6), 1) == (4, newer.version)
        with refused(ts.IndexOutOfRange, "INDEX_OUT_OF_RANGE", r"index 5 .* \(at test_aio.py"):
            await add([1], 1)
        outer = await client.program(lambda x: add(x, x), "shared/outer")
        assert (await outer.time_steps(np.arange(6)))[0].label.startswith("test_aio.py:")

        model = await client.import_model(write_tokenizer(tmp_path), "shared/tok")
        assert_same((await model(texts=["six"]))["input_ids"], encoded(["six"])[0])
        assert await client.release(add, outer, "shared/tok") == 3
    for call in (client.info, lambda: add(1, 2)):
        with refused(ts.Cancelled, "", "closed"):
            await call()


@in_loop
async def test_tables(server):
    async with await ts.aio.connect(server.address) as client:
        await client.create_table("shared/docs", columns=COLUMNS)
        docs = await client.get_table("shared/docs")
        await docs.upsert({"key": [0, 1, 2, 3]}, vector=EYE, team=[7, 8, 8, 9])
        version = await asyncio.create_task(docs.delete([3]))
        assert (await docs.handle()).version == version
        wanted = (docs["team"] == 8) & (docs["key"] != 1)
        assert (await docs.count(), await docs.count(wanted)) == (3, 1)
        assert (await docs.search("vector", EYE[1], where=wanted)).keys.tolist() == [2]
        assert (await docs.get([2, 0]))["team"].tolist() == [8, 7]
        assert (await client.download(wanted)).tolist() == [False, False, True]

        team_of = await client.program(lambda key: docs.get(key)["team"], "shared/team_of")
        assert await team_of(1) == 8
        assert await (await docs.copy("shared/copy")).count() == 3

        await client.create_table("shared/docs", columns={"text": "string"}, replace=True)
        await docs.upsert(key=1, text="one")
        assert (await docs.get([1]))["text"].tolist() == ["one"]
        with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", "no column"):
            docs["team"]


@in_loop
async def test_sessions_move_tensors_of_any_size(server):
    large = normal(3 * MIB // 4)
    async with ts.aio.connect(server.address) as client:
        async with client.session(ttl=60) as s:
            x = await s.upload(large, checksum=True)
            assert x.shape == large.shape and (await s.info()).id == s.id
            assert_same(await s.download(x, checksum=True), large)
            await s.upload(["a", "é"], "texts")
            assert (await s.download("texts")).tolist() == ["a", "é"]

            add = await s.program(lambda y: x + y)
            assert_same(await add(large), large * 2)
            kept = await add(x, keep={0: None})
            assert_same(await s.download(await asyncio.to_thread(lambda: kept[:2])), large[:2] * 2)

            table = await s.create_table()
            await table.upsert(key=[4, 5])
            total = await s.program(lambda keys: ts.sum(keys))
            assert await total(table["key"]) == 9
        assert (await client.info()).session_count == 0


@in_loop
async def test_what_would_block_the_loop_is_refused(server):
    async with ts.aio.connect(server.address) as client, client.session() as s:
        x = await s.upload([1, 2], "x")
        for use in (x.numpy, x.item, lambda: x + 1, lambda: x.shape):
            with refused(ts.InvalidArgument, "INVALID_REQUEST", "block the event loop"):
                use()
        assert "'x'" in repr(x) and [handle.name for handle in await s.list()] == ["x"]


@in_loop
async def test_every_request_leaves_the_loop_free_to_let_it_through(server):
    loop = asyncio.get_running_loop()
    stuck = []

    def through_the_loop(method, message):
        passed = threading.Event()
        loop.call_soon_threadsafe(passed.set)
        if not passed.wait(5):
            stuck.append(method)
        return message

    with proxy_to(server.address) as proxy:
        proxy.on_request = through_the_loop
        async with ts.aio.connect(proxy.address, wait=30) as client, client.session() as s:
            docs = await client.create_table("shared/docs")
            await docs.upsert(key=[1])
            count = await client.program(lambda x: docs.count() + x, "shared/count")
            assert await count(1) == 2
            assert await s.download(await s.upload(3)) == 3

            # The session's own thread holds this lock for as long as it takes to release a name.
            double = await s.program(lambda x: x * 2)
            is_held = threading.Event()

            def release_slowly():
                with s._core.lease._release_lock:
                    is_held.set()
                    time.sleep(0.05)
                    through_the_loop("Release", b"")

            threading.Thread(target=release_slowly).start()
            is_held.wait()
            assert await double(2) == 4
    assert not stuck


@in_loop
async def test_only_small_arguments_and_results_are_converted_on_the_loop(server, monkeypatch):
    threads = []

    def recording(function):
        return lambda *args: threads.append(threading.current_thread()) or function(*args)

    monkeypatch.setattr(_arrays, "encode_strings", recording(_arrays.encode_strings))
    monkeypatch.setattr(_results, "decode_strings", recording(_results.decode_strings))
    async with ts.aio.connect(server.address) as client:
        repeat = await client.program(
            lambda x, n: ts.broadcast_to(x, (n, x.shape[0])), "shared/repeat"
        )
        for texts, n, want in [
            (["a"], 1, [True, True]),
            (["a"], 5000, [True, False]),
            (["a"] * 5000, 1, [False, False]),
            (np.full(5000, "a"), 1, [False, False]),
        ]:
            threads.clear()
            assert (await repeat(texts, n)).size == len(texts) * n
            assert [thread is threading.main_thread() for thread in threads] == want


@pytest.mark.parametrize("padding", [1, MIB // 2], ids=["on the loop", "on a thread"])
@in_loop
async def test_cancelling_a_task_stops_its_run(server, padding):
    def long_product(x):
        rows = ts.broadcast_to(ts.ones((1, 1 << 20)) * x[0], (4096, 1 << 20))
        return ts.sum(ts.max(rows @ rows.T, axis=0))

    async def is_running():
        return (await client.info()).memory_used_bytes >= 64 * MIB

    async def has_stopped():
        return not await is_running()

    async with ts.aio.connect(server.address) as client:
        program = await client.program(long_product, "shared/long")
        task = asyncio.create_task(program(normal(padding), keep={0: "shared/product"}))
        await eventually(is_running)
        await cancel(task)
        await eventually(has_stopped)
        assert await client.list("shared/product") == []


@pytest.mark.parametrize("how", ["tcp", "unix", "file"])
@in_loop
async def test_cancelling_an_upload_frees_it_and_binds_nothing(server, how, tmp_path):
    array = np.zeros(32 * MIB, np.uint8)
    is_under_way = threading.Event()
    may_go_on = threading.Event()

    def progress(done, total):
        if done > 2 * MIB:
            is_under_way.set()
            may_go_on.wait(30)

    async def holds_it():
        return (await s.info()).memory_used_bytes >= MIB

    async def is_freed():
        return not await holds_it()

    async with ts.aio.connect(server.addresses[how == "unix"]) as client, client.session() as s:
        if how == "file":
            np.save(tmp_path / "x.npy", array)
            task = asyncio.create_task(s.upload_file(tmp_path / "x.npy", progress=progress))
        else:
            task = asyncio.create_task(s.upload(array, "x", progress=progress))
        await asyncio.to_thread(is_under_way.wait, 30)
        await eventually(holds_it)
        await cancel(task)
        may_go_on.set()
        await eventually(is_freed)
        assert await s.list() == []


@in_loop
async def test_cancelling_a_download_ends_its_stream(server):
    is_under_way = threading.Event()
    may_go_on = threading.Event()

    def progress(done, total):
        is_under_way.set()
        may_go_on.wait(30)

    async def is_freed():
        return (await client.info()).memory_used_bytes < 32 * MIB

    async with ts.aio.connect(server.address) as client, client.session() as s:
        zeros = await s.program(lambda: ts.zeros(16 * MIB))
        await zeros(keep={0: "x"})
        task = asyncio.create_task(s.download("x", progress=progress))
        await asyncio.to_thread(is_under_way.wait, 30)
        await s.release("x")
        assert not await is_freed()
        await cancel(task)
        await eventually(is_freed)
        may_go_on.set()


@in_loop
async def test_waiting_for_a_server_can_be_cancelled(tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(ts.aio.connect(f"unix://{tmp_path}/s", wait=600), 0.2)

    async def no_thread_is_left():
        return not any("tenside-aio" in x.name for x in set(threading.enumerate()) - before)

    await eventually(no_thread_is_left)


def test_the_two_clients_take_the_same_arguments():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    pairs = [(ts.connect, ts.aio.connect)]
    for name in ("Client", "Session", "Program", "Table"):
        blocking = getattr(ts, name)
        for method, function in inspect.getmembers(getattr(ts.aio, name), inspect.isfunction):
            twin = getattr(blocking, method, None)
            if inspect.isfunction(twin) and (method == "__call__" or method[0] != "_"):
                pairs.append((twin, function))
    assert len(pairs) > 35
    for one, other in pairs:
        assert parameters(one) == parameters(other), one
