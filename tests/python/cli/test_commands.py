"""What the commands print and do. The formats that they move are tested under files/."""

import contextlib
import os
import pty
import subprocess

import numpy as np
import pytest
from client.proxy import proxy_to
from commands import Commands
from files.samples import sample
from safetensors.numpy import save_file
from serving import BINARY
from wire import step


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_a_file_goes_up_is_listed_comes_down_and_is_removed(tenside, tmp_path):
    save_file({"w": sample(2, 3), "b": sample(3, dtype="f16")}, tmp_path / "m.safetensors")
    listing = [
        ["shared/m/b", "f16[3]", "6", "B", "cpu"],
        ["shared/m/w", "f32[2,3]", "24", "B", "cpu"],
    ]
    assert rows(tenside.text("upload", tmp_path / "m.safetensors", "--prefix=shared/m/")) == listing
    assert rows(tenside.text("ls")) == listing
    assert rows(tenside.text("ls", "shared/m/w")) == listing[1:]
    tenside.text("download", "shared/m/w", "-o", "w.npy", cwd=tmp_path)
    assert np.array_equal(np.load(tmp_path / "w.npy"), sample(2, 3))
    assert tenside.text("rm", "shared/m/w", "shared/unknown") == "released 1 name\n"
    assert tenside.json("rm", "--prefix=shared/") == {"releasedCount": "1"}
    assert tenside.text("ls") == ""


def test_a_conversion_without_a_session_leaves_no_session_behind(tenside, alone, tmp_path):
    np.save(tmp_path / "w.npy", sample(2, 32))
    (tensor,) = tenside.json("upload", tmp_path / "w.npy", "--dtype=q8_0")["tensors"]
    assert (tensor["name"], tensor["dtype"]) == ("shared/w", "DTYPE_Q8_0")
    assert alone.call("GetServerInfo").session_count == 0


def test_a_prefix_outside_shared_needs_a_session(tenside, tmp_path):
    np.save(tmp_path / "w.npy", sample(2))
    assert "--session" in tenside.error("upload", tmp_path / "w.npy", "--prefix=mine/")


def test_ls_goes_through_every_page(tenside, alone):
    names = [f"shared/{number:04}" for number in range(2500)]
    steps = [step("eye", name[7:], rows=1) for name in names]
    alone.run(steps, keep={name[7:]: name for name in names})
    assert [row[0] for row in rows(tenside.text("ls"))] == names


def test_names_cannot_steer_the_terminal(tenside, alone):
    alone.upload("shared/é\x1b[2J\n\u202e", sample(1))
    assert tenside.text("ls").startswith(r"shared/é\u{1b}[2J\n\u{202e}  f32[1]")
    assert "\x1b" not in tenside.error("download", "\x1b[2J", "-o", "unwritten.npy")


def test_info_describes_the_server(start, tmp_path):
    caller = start("--threads=3", "--memory-limit=1GiB", f"--volume=models={tmp_path},mmap")
    tenside = Commands(caller, caller.server.address)
    text = tenside.text("info")
    assert all(fact in text for fact in ("3 threads", "of 1.0 GiB", "models (mmap)"))
    assert tenside.json("info")["limits"]["memoryLimitBytes"] == str(1 << 30)


def test_info_says_whether_there_is_a_store(start, tenside):
    assert ["store", "yes;"] in [row[:2] for row in rows(tenside.text("info"))]
    caller = start("--store=memory")
    text = Commands(caller, caller.server.address).text("info")
    assert ["store", "none;"] in [row[:2] for row in rows(text)]


def test_the_server_may_come_from_a_variable_and_be_a_unix_socket(start, tmp_path):
    caller = start(listen=[f"unix://{tmp_path}/s"])
    caller.upload("shared/x", sample(1))
    variables = os.environ | {"TENSIDE_SERVER": caller.server.address}
    assert subprocess.check_output([BINARY, "ls"], env=variables).startswith(b"shared/x")


def test_a_server_that_is_not_there_is_named(alone, tmp_path):
    assert f"{tmp_path}/absent" in Commands(alone, f"unix://{tmp_path}/absent").error("info")


def test_a_refusal_comes_with_its_reason(tenside):
    assert "(NAME_NOT_FOUND)" in tenside.error("download", "shared/absent", "-o", "unwritten.npy")


@pytest.mark.parametrize("command", [["upload", "w.npy"], ["download", "shared/w", "-ow.npy"]])
def test_a_terminal_gets_a_progress_bar(tenside, alone, tmp_path, command):
    np.save(tmp_path / "w.npy", sample(1024, 1024))
    alone.upload("shared/w", sample(1024, 1024))
    screen, terminal = pty.openpty()
    options = {"cwd": tmp_path, "env": os.environ | {"TERM": "xterm"}, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(tenside.words(*command), stderr=terminal, **options) as process:
        os.close(terminal)
        shown = b""
        # The end of a terminal's output is an error.
        with contextlib.suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 0
    assert b"/4.00 MiB" in shown


def test_every_kind_of_call_states_the_revision_that_it_needs(alone, tmp_path):
    np.save(tmp_path / "w.npy", sample(2))
    with proxy_to(alone.server.address) as proxy:
        tenside = Commands(alone, proxy.address)
        revision = str(tenside.json("info")["apiRevision"])
        tenside.text("upload", tmp_path / "w.npy")
        tenside.text("download", "shared/w", "-o", tmp_path / "back.npy")
    assert {"GetServerInfo", "LoadStream", "GetTensor", "Download"} <= proxy.headers.keys()
    assert {headers["tenside-min-revision"] for headers in proxy.headers.values()} == {revision}
