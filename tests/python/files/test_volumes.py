import os
import subprocess
import threading

import numpy as np
import pytest
from files.samples import assert_same_arrays, edit_safetensors_header, sample
from safetensors.numpy import save_file
from serving import BINARY
from wire import refused, step

OUTSIDE = ("PATH_OUTSIDE_VOLUME", "PERMISSION_DENIED")


@pytest.fixture
def fenced(start, tmp_path):
    """A server whose volume has links to a folder beside it."""
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    np.save(outside / "x.npy", sample(2))
    (inside / "relative").symlink_to("../outside")
    (inside / "absolute").symlink_to(outside)
    (inside / "link.npy").symlink_to("../outside/x.npy")
    (inside / "index.json").write_text('{"weight_map": {"x": "../outside/x.npy"}}')
    caller = start(f"--volume=v={inside},rw")
    caller.upload("shared/new", sample(5))
    yield caller
    assert os.listdir(outside) == ["x.npy"]
    assert np.array_equal(np.load(outside / "x.npy"), sample(2))


def test_no_path_or_link_leads_a_load_out(fenced, tmp_path):
    ways_out = ["..", "../outside/x.npy", "relative/x.npy", "absolute/x.npy", "relative"]
    for path in [*ways_out, "link.npy", "index.json", str(tmp_path / "outside/x.npy")]:
        with refused(*OUTSIDE):
            fenced.call("Load", volume="v", path=path, prefix="shared/")


def test_no_path_or_link_leads_a_save_out(fenced, tmp_path):
    ways_out = ["../outside/x.npy", "relative/x.npy", "absolute/x.npy", "relative/new/x.npy"]
    for path in [*ways_out, "new/../../outside/x.npy", str(tmp_path / "outside/x.npy")]:
        with refused(*OUTSIDE):
            fenced.call("Save", volume="v", path=path, prefix="shared/")


def test_a_save_onto_a_link_replaces_the_link(fenced, tmp_path):
    fenced.call("Save", volume="v", path="link.npy", prefix="shared/")
    assert np.array_equal(np.load(tmp_path / "inside/link.npy"), sample(5))


def test_a_hugging_face_cache_loads_from_its_root_and_says_so_otherwise(start, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/0123"
    snapshot.mkdir(parents=True)
    (tmp_path / "models--a--b/blobs").mkdir()
    save_file({"w": sample(3)}, tmp_path / "models--a--b/blobs/89ab")
    (snapshot / "model.safetensors").symlink_to("../../blobs/89ab")
    caller = start(f"--volume=cache={tmp_path},mmap", f"--volume=snapshot={snapshot}")
    with refused(*OUTSIDE, naming="mount the cache's root"):
        caller.call("Load", volume="snapshot", prefix="shared/")
    caller.call("Load", volume="cache", path="models--a--b/snapshots/0123", prefix="shared/")
    assert np.array_equal(caller.download("shared/w"), sample(3))


@pytest.mark.parametrize("volume", ["plain", "mapped"])
def test_only_a_volume_marked_rw_is_written(by_server, folder, volume):
    by_server.session.upload("x", sample(2))
    with refused("VOLUME_READ_ONLY", "PERMISSION_DENIED"):
        by_server.session.call("Save", volume=volume, path=f"{folder.name}/x.npy", prefix="")
    assert os.listdir(folder) == []


def test_an_unknown_volume_is_answered_with_the_known_ones(by_server):
    with refused("VOLUME_NOT_FOUND", "NOT_FOUND", naming='"mapped", "plain", "rw"'):
        by_server.session.call("Load", volume="models", path="x.npy")


@pytest.mark.parametrize(
    ("volume", "naming"),
    [("v=.,rw,mmap", "never both"), ("v=.,mmap,rw", "never both"), ("v=absent", "cannot open")],
)
def test_a_bad_volume_stops_the_start(tmp_path, volume, naming):
    command = [BINARY, "serve", "--listen=127.0.0.1:0", f"--volume={volume}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, cwd=tmp_path)
    assert done.returncode != 0 and naming in done.stderr


def test_a_mapped_file_is_not_copied_and_counts_against_no_limit(start, tmp_path):
    w = sample(4096, 4096)
    save_file({"w": w}, tmp_path / "m.safetensors")
    caller = start("--memory-limit=16MiB", f"--volume=v={tmp_path},mmap")
    private = caller.server.memory("RssAnon")
    reply = caller.call("Load", volume="v", path="m.safetensors", prefix="shared/")
    product = step("matmul", "y", a="x", b="shared/w", transpose_b=True)
    (y,) = caller.fetch([product], {"x": w[:2]})
    np.testing.assert_allclose(y, w[:2].astype(np.float64) @ w.T, rtol=1e-5)
    assert reply.tensors["w"].mapped
    assert caller.server.memory("RssAnon") - private < w.nbytes / 4
    assert caller.call("GetServerInfo").memory_mapped_bytes >= w.nbytes
    caller.call("Release", prefix="shared/")
    assert caller.call("GetServerInfo").memory_mapped_bytes == 0


def test_a_mapped_tensor_outlives_a_file_that_is_replaced_by_renaming(by_mapping, folder):
    np.save(folder / "x.npy", sample(5000))
    by_mapping.load("x.npy")
    np.save(folder / "new.npy", sample(3, seed=1))
    (folder / "new.npy").replace(folder / "x.npy")
    assert by_mapping.handle("x").mapped
    assert_same_arrays(by_mapping.arrays(), {"x": sample(5000)})


def test_a_misaligned_or_converted_tensor_is_copied(by_mapping, folder):
    tensors = {"wide": sample(4), "narrow": sample(4, dtype="f16")}
    for name, misalign in {"even": 0, "odd": 2}.items():
        save_file(tensors, folder / name)
        edit_safetensors_header(folder / name, misalign=misalign)
    for reply in (by_mapping.load("odd"), by_mapping.load("even", dtype="f16")):
        mapped = {name: handle.mapped for name, handle in reply.tensors.items()}
        assert mapped == {"wide": False, "narrow": True}


def test_a_file_that_is_written_to_during_a_load_is_refused(by_server, folder):
    np.save(folder / "w.npy", np.zeros(1 << 24, np.float32))
    is_over = threading.Event()

    def keep_writing():
        with open(folder / "w.npy", "r+b", buffering=0) as file:
            while not is_over.wait(0.001):
                os.pwrite(file.fileno(), b"x", 1 << 20)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        with refused("FILE_ACCESS_FAILED", "FAILED_PRECONDITION") as caught:
            # A load can fall between two writes.
            for _ in range(100):
                by_server.load("w.npy")
                by_server.session.call("Release", names=["w"])
    finally:
        is_over.set()
        writer.join()
    assert "changed while it was read" in caught.value.details()
    assert by_server.names() == []


def test_a_load_that_fails_late_leaves_the_old_weights(by_server, folder):
    old = {"a": sample(4), "b": sample(4000)}
    np.savez(folder / "old.npz", **old)
    by_server.load("old.npz")
    np.savez(folder / "new.npz", a=sample(4, seed=1), b=sample(4000, seed=1))
    content = bytearray((folder / "new.npz").read_bytes())
    content[8000] ^= 1
    (folder / "new.npz").write_bytes(content)
    with refused("INVALID_FILE", naming='tensor "b"'):
        by_server.load("new.npz")
    with refused("VERSION_MISMATCH", "ABORTED"):
        by_server.load("old.npz", dtype="f16", if_version={"a": 0})
    assert_same_arrays(by_server.arrays(), old)
