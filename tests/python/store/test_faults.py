"""Stores that are in use, full, damaged, too new or too large."""

import concurrent.futures
import contextlib
import os
import resource
import subprocess
import zlib

import grpc
import numpy as np
import pytest
from rows import Rows, column, vectors
from serving import BINARY
from store.every_kind import bind_all
from wire import refused


def refusal_to_start(*flags, **options):
    command = [BINARY, "serve", "--listen=127.0.0.1:0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def stop(caller):
    caller.server.process.terminate()
    assert caller.server.process.wait() == 0


def test_the_default_folder_is_made_at_the_first_write_and_serves_one_server(start, tmp_path):
    default = dict(cwd=tmp_path, env={x: y for x, y in os.environ.items() if x != "TENSIDE_STORE"})
    first, second = start(**default), start(**default)
    assert not list(tmp_path.iterdir())
    first.upload("shared/x", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["tenside-store"]
    assert "--store" in refusal_to_start(**default)
    for _ in range(2):
        with refused("FILE_ACCESS_FAILED", "FAILED_PRECONDITION", naming="--store"):
            second.upload("shared/y", 2)
        stop(first)
    assert not second.call("List").tensors
    assert start(**default).download("shared/x") == 1


def test_a_named_folder_is_locked_from_the_start(restart, folder):
    restart()
    assert "--store" in refusal_to_start(f"--store={folder}")


def test_a_store_that_cannot_be_made_fails_the_write_and_serves_sessions(start):
    caller = start("--store=/proc/tenside-store")
    with refused("FILE_ACCESS_FAILED", "FAILED_PRECONDITION", naming="--store"):
        caller.upload("shared/x", 1)
    assert not caller.call("List").tensors
    with caller.session() as session:
        session.upload("x", 1)


def test_a_full_disk_fails_writes_and_changes_nothing_while_reads_go_on(restart):
    caller = restart()
    table = Rows.create(caller, "shared/t", column("vector", "f32", 256))
    table.upsert(key=np.arange(10), vector=vectors(10, 256))
    caller.upload("shared/x", [1])
    before = caller.call("List")

    def limit_files(size):
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(caller.server.process.pid, resource.RLIMIT_FSIZE, limits)

    limit_files(4096)
    with caller.session() as session:
        session.upload("own", [2])
        for write in [
            lambda: caller.upload("shared/x", vectors(1000, 256)),
            lambda: table.upsert(key=np.arange(1000), vector=vectors(1000, 256)),
            lambda: table.upsert(key=1, vector=np.ones(256)),
            lambda: session.run(keep={"own": "shared/x"}, release=["own"]),
        ]:
            with refused("DISK_FULL", "RESOURCE_EXHAUSTED", naming="free some space"):
                write()
        assert session.download("own") == [2]
    assert caller.call("List") == before
    assert np.array_equal(table.columns("vector")[0], vectors(10, 256))

    limit_files(resource.RLIM_INFINITY)
    caller.upload("shared/y", [3])
    after = caller.call("List")
    assert restart().call("List") == after


def test_a_release_works_on_a_full_disk_beside_writers_that_keep_trying(restart):
    caller = restart()
    names = [caller.upload(f"shared/{nth}", nth).name for nth in range(20)]
    size = (4 << 20) + 4096
    resource.prlimit(caller.server.process.pid, resource.RLIMIT_FSIZE, (size, size))
    with refused("DISK_FULL", "RESOURCE_EXHAUSTED"):
        for nth in range(1000):
            caller.upload(f"shared/filling {nth}", vectors(100, 256))

    def keep_writing(name):
        while names:
            with contextlib.suppress(grpc.RpcError):
                caller.upload(f"shared/writer {name}", vectors(200, 256))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        pool.map(keep_writing, range(4))
        try:
            while names:
                assert caller.call("Release", names=[names.pop()]).released_count == 1
        finally:
            names.clear()


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def spoil_a_record(path):
    path.write_bytes(path.read_bytes().replace(b"shared/view", b"shared/vieW"))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.blob", flip_a_byte),
        ("*.blob", lambda path: os.truncate(path, path.stat().st_size - 1)),
        ("*.blob", os.unlink),
        ("catalogue.redb", spoil_a_record),
        ("catalogue.redb", lambda path: os.truncate(path, 0)),
        ("catalogue.redb", os.unlink),
        ("tenside.format", flip_a_byte),
    ],
)
def test_damage_to_any_file_stops_the_start(restart, folder, tmp_path, pattern, damage):
    caller = restart(f"--volume=v={tmp_path}")
    bind_all(caller, tmp_path)
    stop(caller)
    paths = list(folder.glob(pattern))
    assert paths
    for path in paths:
        whole = path.read_bytes()
        damage(path)
        assert "put a backup in its place" in refusal_to_start(f"--store={folder}")
        path.write_bytes(whole)


def test_a_store_from_a_newer_release_stops_the_start_and_is_left_alone(restart, folder):
    caller = restart()
    caller.upload("shared/x", 1)
    stop(caller)
    line = b"tenside store format 2\n"
    (folder / "tenside.format").write_bytes(line + b"%08x\n" % zlib.crc32(line))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "the release that wrote it" in refusal_to_start(f"--store={folder}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_store_too_large_for_the_limit_stops_the_start_and_is_left_whole(restart, folder):
    caller = restart()
    caller.upload("shared/x", vectors(4096, 2048))
    stop(caller)
    said = refusal_to_start(f"--store={folder}", "--memory-limit=24MiB")
    assert "--memory-limit" in said and str(32 << 20) in said
    assert np.array_equal(restart().download("shared/x"), vectors(4096, 2048))


def test_a_folder_with_other_files_is_not_taken_for_a_store(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "--store" in refusal_to_start(f"--store={tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
