"""What a server finds under shared/ after it was killed."""

import json
import pathlib
import shutil
import tarfile
import time

import numpy as np
import pytest
import tenside as ts
from imports import onnx_files
from model_folders import tiny_folders
from rows import Rows, column, vectors
from safetensors.numpy import save_file
from store.every_kind import bind_all, check_all
from tiny_files import write_tokenizer
from wire import refused, step


def used(caller):
    return caller.call("GetServerInfo", skip_devices=True).memory_used_bytes


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.blob"))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_every_kind_of_value_comes_back_with_its_handle(restart, tmp_path):
    caller = restart(f"--volume=v={tmp_path}")
    bind_all(caller, tmp_path)
    before = caller.call("List")
    caller = restart()
    assert caller.call("List") == before
    check_all(caller)
    latest = max(handle.version for handle in [*before.tensors, *before.programs, *before.tables])
    assert caller.upload("shared/new", [1]).version > latest


def test_a_store_of_format_version_1_opens_whole(restart, folder):
    """The archive is a folder in which `bind_all` ran. It must never be made again."""
    with tarfile.open(pathlib.Path(__file__).with_name("version_1.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    caller = restart()
    check_all(caller)
    caller.upload("shared/new", [1])
    check_all(restart())


def test_views_still_share_their_storage_which_goes_with_the_last_of_them(restart, folder):
    table = vectors(1024, 1024)
    with restart().session() as session:
        session.upload("table", table)
        rows = step("slice", "rows", input="table", ranges=[dict(axis=0, start=10, stop=12)])
        session.run([rows], keep={"rows": "shared/rows"})
        session.call("Transpose", name="shared/turned", input="table")
    caller = restart()
    assert table.nbytes == disk_bytes(folder) < used(caller) < 1.1 * table.nbytes
    caller.call("Transpose", name="shared/back", input="shared/turned")
    caller.call("Release", names=["shared/turned", "shared/rows"])
    caller = restart()
    assert np.array_equal(caller.download("shared/back"), table)
    assert disk_bytes(folder) == table.nbytes
    caller.call("Release", prefix="shared/")
    eventually(lambda: disk_bytes(folder) == 0)
    assert not restart().call("List").tensors


def test_models_and_tokenizers_from_a_caller_need_their_files_no_more(restart, folder, tmp_path):
    files = tmp_path / "files"
    (files / "embedder").mkdir(parents=True)
    tiny_folders.embedder(files / "embedder")
    tokenizer = write_tokenizer(files)
    weight = np.arange(400_000, dtype=np.float32).reshape(4, -1) % 13
    onnx_files.write(files / "big/weights", bytes(3 << 20) + weight.tobytes() + bytes(99))
    parts = [onnx_files.external("w", weight.shape, "weights", 3 << 20)]
    parts.append(onnx_files.tensor("b", np.float32([1])))
    onnx_files.write(files / "big/model.onnx", onnx_files.linear(*parts, 4))

    def answers(caller):
        with ts.connect(caller.server.address) as client, client.session() as s:
            if files.exists():
                s.import_model(files / "embedder", name="shared/embed")
                s.import_tokenizer(tokenizer, name="shared/tokenizer")
                s.import_model(files / "big", name="shared/big", dtype="f16")
                shutil.rmtree(files)
            return [
                s.get_program("shared/embed")(texts=tiny_folders.TEXTS)["embeddings"].tobytes(),
                s.get_program("shared/tokenizer")(texts=tiny_folders.TEXTS)["input_ids"].tobytes(),
                s.get_program("shared/big")(np.ones((1, 4), np.float32))["logits"].tobytes(),
                caller.call("List"),
            ]

    before = answers(restart())
    caller = restart()
    assert answers(caller) == before
    caller.call("Release", prefix="shared/")
    eventually(lambda: not list(folder.glob("*.blob")))


def test_a_mapped_tensor_is_mapped_again_and_so_still_fits(restart, tmp_path):
    weights = vectors(4096, 2048)
    save_file({"w": weights}, tmp_path / "w.safetensors")
    limit = "--memory-limit=24MiB"
    caller = restart(f"--volume=v={tmp_path},mmap", limit)
    caller.call("Load", volume="v", path="w.safetensors", prefix="shared/")
    caller = restart(limit)
    assert caller.call("GetTensor", name="shared/w").tensor.mapped
    assert np.array_equal(caller.download("shared/w"), weights)


def test_a_preload_is_not_stored_and_gives_way_to_what_callers_stored(restart, folder, tmp_path):
    def preload(value):
        one = dict(outputs=["x"], create=dict(dtype="DTYPE_I64", int_fill=value))
        runs = [dict(steps=[one], keep={"x": f"shared/{name}"}) for name in "ab"]
        add = dict(table_upsert=dict(table="shared/t", columns={"key": "x"}))
        contents = dict(tables=[dict(name="shared/t")], runs=[*runs, dict(steps=[one, add])])
        (tmp_path / "preload.json").write_text(json.dumps(contents))
        return f"--preload={tmp_path / 'preload.json'}"

    caller = restart(preload(1))
    assert not list(folder.iterdir())
    caller.upload("shared/a", 5)
    Rows(caller, "shared/t").upsert(key=9)
    with open(tmp_path / "log", "w") as log:
        caller = restart(preload(2), stderr=log)
    assert [caller.download(f"shared/{name}") for name in "ab"] == [5, 2]
    assert Rows(caller, "shared/t").columns("key")[0].tolist() == [1, 9]
    said = (tmp_path / "log").read_text()
    assert "stored value" in said and "shared/a" in said and "shared/b" not in said
    caller.call("Release", names=["shared/a"])
    assert restart(preload(3)).download("shared/a") == 3


def test_compaction_gives_back_the_disk_of_deleted_rows(restart, folder):
    table = Rows.create(restart(), "shared/t", column("vector", "f32", 256))
    rows = vectors(8000, 256)
    table.upsert(key=np.arange(8000), vector=rows)
    version = table.delete(np.arange(8000)[np.arange(8000) % 4 > 0]).version
    eventually(lambda: disk_bytes(folder) < 1.1 * rows[::4].nbytes)
    table = Rows(restart(), "shared/t")
    assert table.handle().version == version
    assert np.array_equal(table.columns("vector")[0], rows[::4])


def test_sessions_are_not_stored_and_a_memory_store_keeps_nothing(restart, start, folder):
    caller = restart()
    assert caller.call("GetServerInfo", skip_devices=True).has_store
    with caller.session() as session:
        session.upload("x", vectors(1000, 100))
        Rows.create(session, "t").upsert(key=1)
        caller.call("Release", names=["shared/none"])
    assert not list(folder.iterdir())
    caller = start("--store=memory")
    assert not caller.call("GetServerInfo", skip_devices=True).has_store
    with refused("NO_STORE", "FAILED_PRECONDITION"):
        list(caller.call("Backup"))


def fill_with_tensors(caller):
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        for nth in range(1000):
            caller.upload(f"shared/filling {nth}", np.full(1 << 20, nth % 256, np.uint8))


def a_model(caller, volume):
    onnx_files.write(volume / "model.onnx", onnx_files.filled(1, 2048, 2048))
    caller.call("Import", volume="v", path="model.onnx", name="shared/model")


def a_table_of_keys(caller, volume):
    table = Rows.create(caller, "shared/t")
    for keys in np.split(np.arange(600_000), 12):
        table.upsert(key=keys)
    table.settled()


def copies_of_a_table(caller, volume):
    Rows.create(caller, "shared/t").upsert(key=np.arange(100_000))
    for nth in range(8):
        caller.call("CreateTable", name=f"shared/copy {nth}", copy_of="shared/t")


def a_view_of_a_preloaded_tensor(caller, volume):
    caller.call("Transpose", name="shared/turned", input="shared/preloaded")


def small_mapped_tensors(caller, volume):
    save_file({str(nth): vectors(256, 256, nth) for nth in range(60)}, volume / "w.safetensors")
    caller.call("Load", volume="v", path="w.safetensors", prefix="shared/")


@pytest.mark.parametrize(
    "bind",
    [
        a_model,
        a_table_of_keys,
        copies_of_a_table,
        a_view_of_a_preloaded_tensor,
        small_mapped_tensors,
    ],
)
def test_what_fitted_the_memory_limit_fits_it_again(restart, tmp_path, bind):
    ones = dict(outputs=["x"], create=dict(dtype="DTYPE_F32", shape=[2048, 1024], fill=1))
    runs = [dict(steps=[ones], keep={"x": "shared/preloaded"})]
    (tmp_path / "preload.json").write_text(json.dumps(dict(runs=runs)))
    flags = ["--memory-limit=64MiB", f"--preload={tmp_path / 'preload.json'}"]
    caller = restart(*flags, f"--volume=v={tmp_path},mmap")
    bind(caller, tmp_path)
    fill_with_tensors(caller)
    before = used(caller)
    assert abs(used(restart(*flags)) - before) < 1 << 20
