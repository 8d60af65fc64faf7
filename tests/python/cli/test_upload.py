"""`tenside upload` binds all of a model or none of it."""

import concurrent.futures
import signal
import subprocess
import threading

import numpy as np
import pytest
from client.checks import eventually
from client.proxy import proxy_to
from commands import Commands
from safetensors.numpy import save_file
from wire import step

MIB = 1 << 20
NAMES = [f"w{nth:02}" for nth in range(32)]


def write_model(path, version, elements=1 << 16):
    save_file({name: np.full(elements, version, np.float32) for name in NAMES}, path)
    return path


def versions_seen(caller):
    """The versions that one run finds among the tensors."""
    steps = [step("max", name, input=f"shared/{name}") for name in NAMES]
    return {found.item() for found in caller.fetch(steps, names=NAMES)}


@pytest.mark.parametrize("flags", [[], ["--dtype=f16"]], ids=["plain", "converted"])
def test_no_run_sees_two_versions_while_a_model_is_replaced(tenside, alone, tmp_path, flags):
    models = [write_model(tmp_path / f"{version}.safetensors", version) for version in range(4)]
    tenside.text("upload", models[0], *flags)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        uploads = pool.submit(lambda: [tenside.text("upload", m, *flags) for m in models[1:]])
        while not uploads.done():
            assert len(versions_seen(alone)) == 1
        uploads.result()
    assert versions_seen(alone) == {3}


def test_ctrl_c_leaves_the_old_model_and_holds_no_memory(tenside, alone, tmp_path):
    tenside.text("upload", write_model(tmp_path / "old.safetensors", 1))
    used = alone.call("GetServerInfo", skip_devices=True).memory_used_bytes
    halfway, interrupted = threading.Event(), threading.Event()
    sizes = []

    def stop_halfway(_method, message):
        sizes.append(len(message))
        if sum(sizes) > 4 * MIB:
            halfway.set()
            interrupted.wait(30)
        return message

    with proxy_to(alone.server.address) as proxy:
        proxy.on_request = stop_halfway
        new = write_model(tmp_path / "new.safetensors", 2)
        words = Commands(alone, proxy.address).words("upload", new)
        # A shell has its background jobs ignore SIGINT, and their children inherit that.
        with subprocess.Popen(["env", "--default-signal=INT", *words]) as upload:
            assert halfway.wait(30)
            upload.send_signal(signal.SIGINT)
        interrupted.set()
    assert upload.returncode == -signal.SIGINT
    assert versions_seen(alone) == {1}
    eventually(lambda: alone.call("GetServerInfo", skip_devices=True).memory_used_bytes == used)


def test_a_model_that_does_not_fit_leaves_the_old_one(start, tmp_path):
    caller = start("--memory-limit=64MiB")
    tenside = Commands(caller, caller.server.address)
    tenside.text("upload", write_model(tmp_path / "old.safetensors", 1))
    too_large = write_model(tmp_path / "new.safetensors", 2, elements=MIB * 5 // 8)
    assert "(MEMORY_LIMIT)" in tenside.error("upload", too_large)
    assert versions_seen(caller) == {1}


def test_a_tensor_that_proves_damaged_leaves_the_old_model(tenside, alone, tmp_path):
    tenside.text("upload", write_model(tmp_path / "old.safetensors", 1))
    arrays = {name: np.full(4096, 2, np.float32) for name in NAMES}
    arrays[NAMES[-1]][-1] = 12345
    np.savez(tmp_path / "new.npz", **arrays)
    sound = (tmp_path / "new.npz").read_bytes()
    (tmp_path / "new.npz").write_bytes(sound.replace(np.float32(12345).tobytes(), bytes(4)))
    assert NAMES[-1] in tenside.error("upload", tmp_path / "new.npz")
    assert versions_seen(alone) == {1}


@pytest.mark.parametrize("flags", [[], ["--dtype=f16"]], ids=["plain", "converted"])
def test_a_pool_takes_an_upload_only_to_a_sessions_own_names(start, tmp_path, flags):
    caller = start("--pool")
    model = write_model(tmp_path / "m.safetensors", 1, elements=4)
    message = Commands(caller, caller.server.address).error("upload", model, *flags)
    assert "(NO_STORE)" in message
    with caller.session() as session:
        tenside = Commands(session, caller.server.address)
        assert "(NO_STORE)" in tenside.error("upload", model, *flags)
        tenside.text("upload", model, "--prefix=own/", *flags)
        assert session.call("List", prefix="own/").tensors
    assert not caller.call("List").tensors


def test_each_of_forty_thousand_tensors_is_printed(tenside, tmp_path):
    names = sorted(f"layers.{nth}.{'w' * 60}" for nth in range(40_000))
    save_file(dict.fromkeys(names, np.zeros(1, np.float32)), tmp_path / "m.safetensors")
    lines = tenside.text("upload", tmp_path / "m.safetensors").splitlines()
    assert [line.split()[:2] for line in lines] == [[f"shared/{name}", "f32[1]"] for name in names]


@pytest.mark.parametrize("path", [".", "..", "../model/", "model.safetensors"])
def test_a_path_may_be_relative_and_its_files_may_be_links(tenside, alone, tmp_path, path):
    (tmp_path / "model/below").mkdir(parents=True)
    (tmp_path / "model/model.safetensors").symlink_to(write_model(tmp_path / "blob", 1, elements=4))
    tenside.text("upload", path, cwd=tmp_path / ("model/below" if path == ".." else "model"))
    assert versions_seen(alone) == {1}
