"""`tenside backup` gives a store that a server starts from, or a folder that none does."""

import concurrent.futures
import itertools
import subprocess
import threading

import numpy as np
import pytest
from client.proxy import Shed, proxy_to
from commands import Commands
from files.samples import sample
from imports.onnx_files import filled, write
from service.observing import eventually
from serving import BINARY
from tenside.v1 import service_pb2
from wire import decode, step

DOCS = "shared/docs"
WEIGHTS = sample(1024, 1024)


def part_of(message):
    return service_pb2.BackupResponse.FromString(message).WhichOneof("part")


def assert_no_server_starts(folder):
    command = [BINARY, "serve", "--listen=127.0.0.1:0", f"--store={folder}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and "unfinished backup" in done.stderr, done.stderr


def write_round(caller, writer, number):
    """One commit gives the round's number to a large tensor and to each of the writer's rows."""
    columns = {"key": "keys", "round": "rounds"}
    inputs = {"keys": np.arange(50) + 50 * writer, "rounds": np.full(50, number)}
    steps = [step("table_upsert", [], table=DOCS, columns=columns)]
    inputs["mark"] = np.full(100_000, number)
    caller.run(steps, inputs, keep={"mark": f"shared/mark{writer}"})


def test_a_backup_beside_writers_is_of_one_moment(start, alone, tenside, tmp_path):
    alone.upload("shared/w", WEIGHTS)
    alone.call("Transpose", name="shared/view", input="shared/w")
    product = step("matmul", "y", a="x", b="shared/view")
    alone.call("RegisterProgram", name="shared/f", parameters=["x"], steps=[product], results=["y"])
    tenside.text("import", write(tmp_path / "model.onnx", filled(2)), "--name=shared/model")
    (tmp_path / "model.onnx").unlink()
    tenside.text("table create", DOCS, "--column=round=i64")
    acknowledged, stop = [-1, -1], threading.Event()

    def keep_writing(writer):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            write_round(alone, writer, number)
            acknowledged[writer] = number

    floors = []
    with concurrent.futures.ThreadPoolExecutor() as threads:
        writers = [threads.submit(keep_writing, writer) for writer in range(2)]
        try:
            for copy in range(4):
                seen = max(acknowledged)
                eventually(lambda seen=seen: min(acknowledged) > seen)
                floors.append(list(acknowledged))
                assert tenside.json("backup", tmp_path / str(copy))["nameCount"] == "7"
        finally:
            stop.set()
    for writer in writers:
        writer.result()

    for copy, floor in enumerate(floors):
        restored = start(f"--store={tmp_path / str(copy)}")
        for writer in range(2):
            [number] = set(restored.download(f"shared/mark{writer}").tolist())
            get = step("table_get", "rounds", table=DOCS, keys="keys", columns=["round"])
            [rounds] = restored.fetch([get], {"keys": np.arange(50) + 50 * writer})
            assert number >= floor[writer] and rounds.tolist() == [number] * 50
        assert np.array_equal(restored.download("shared/view"), WEIGHTS.T)
        assert restored.call("GetServerInfo").memory_used_bytes < 2 * WEIGHTS.nbytes
        first = np.eye(1, 1024, dtype=np.float32)
        y = restored.run(inputs={"x": first}, program="shared/f").outputs["y"]
        assert np.array_equal(decode(y)[0], WEIGHTS[:, 0])
        reply = restored.run(inputs={"features": np.ones((1, 4), "f4")}, program="shared/model")
        assert decode(reply.outputs["logits"]).tolist() == [[10, 10, 10]]


def test_an_empty_store_is_copied_to_a_new_folder(start, tenside, tmp_path):
    assert tenside.text("backup", "a/b", cwd=tmp_path) == "copied 0 names, 0 B, to a/b\n"
    assert not start(f"--store={tmp_path}/a/b").call("List").tensors


def test_nothing_is_overwritten(start, tmp_path):
    caller = start(f"--store={tmp_path}/live")
    caller.upload("shared/w", WEIGHTS)
    tenside = Commands(caller, caller.server.address)
    tenside.text("backup", tmp_path / "old")
    write(tmp_path / "other/notes", b"mine")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    for name, cause in [
        ("old", "is not empty"),
        ("other", "is not empty"),
        ("other/notes", "is not a folder"),
        ("live", "another process"),
    ]:
        [line] = tenside.error("backup", tmp_path / name).splitlines()
        assert cause in line
    assert files() == before


def shed():
    raise Shed


@pytest.mark.parametrize(
    ("part", "replacement", "cause"),
    [
        ("name_count", shed, "OVERLOADED"),
        ("name_count", lambda: {"record": {"key": b"k"}}, "ended before its last message"),
        ("record", lambda: {"name_count": 1}, "after its last message"),
        ("chunk", lambda: {"chunk": b"short"}, "bytes"),
        ("chunk", lambda: {}, "does not know"),
    ],
)
def test_a_stream_that_is_not_whole_gives_no_store(alone, tmp_path, part, replacement, cause):
    alone.upload("shared/w", WEIGHTS)

    def damage(_, message):
        if part_of(message) != part:
            return message
        return service_pb2.BackupResponse(**replacement()).SerializeToString()

    with proxy_to(alone.server.address) as proxy:
        proxy.on_answer = damage
        assert cause in Commands(alone, proxy.address).error("backup", tmp_path)
    assert_no_server_starts(tmp_path)


def test_another_format_is_refused_before_anything_is_written(alone, tmp_path):
    with proxy_to(alone.server.address) as proxy:
        proxy.on_answer = lambda *_: service_pb2.BackupResponse(
            format_version=9
        ).SerializeToString()
        assert "has format 9" in Commands(alone, proxy.address).error("backup", tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


def test_a_killed_backup_gives_no_store(alone, tmp_path):
    alone.upload("shared/w", WEIGHTS)
    killed = threading.Event()

    def hold_the_last(_, message):
        if part_of(message) == "name_count":
            killed.wait(60)
        return message

    with proxy_to(alone.server.address) as proxy:
        proxy.on_answer = hold_the_last
        with subprocess.Popen(Commands(alone, proxy.address).words("backup", tmp_path)) as process:
            eventually(lambda: list(tmp_path.glob("*.blob")))
            process.kill()
        killed.set()
    assert_no_server_starts(tmp_path)


def test_a_reader_gets_no_backup(start, tmp_path):
    (tmp_path / "tokens").write_text("someone read the-token-of-a-reader\n")
    caller = start(f"--token-file={tmp_path}/tokens")
    words = ["backup", tmp_path / "copy", "--token=the-token-of-a-reader"]
    assert "ROLE_MISSING" in Commands(caller, caller.server.address).error(*words)
    assert not (tmp_path / "copy").exists()
