"""`tenside import`, `--model`, a preload file's `imports`, and the page that shows them."""

import json
import subprocess

import numpy as np
import pytest
from imports.onnx_files import filled, model, node, value, write
from model_folders.tiny_folders import embedder
from pages import blocks, follow, serve_flags
from serving import BINARY
from wire import decode, step

ONES = np.ones((1, 4), np.float32)
SIGNATURE = """\
parameters  features: f32[batch, 4]
results     logits: f32[batch, 3]
nodes       2
weights     60 B
device      cpu
"""


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.onnx", filled(2))


def command(*words):
    return subprocess.run([BINARY, *words], capture_output=True, text=True, timeout=60)


def logits(caller, name):
    return decode(caller.run(program=name, inputs={"features": ONES}).outputs["logits"]).tolist()


def test_an_imported_model_is_listed_shown_and_released(tenside, served, path):
    printed = tenside.text("import", path, "--name", "shared/m")
    assert printed.startswith("name        shared/m\nversion") and printed.endswith(SIGNATURE)
    assert logits(served, "shared/m") == [[10] * 3]
    assert tenside.text("show", "shared/m").startswith(f"{printed}batches ")
    assert tenside.text("ls") == "shared/m  program(features) -> logits  60 B  cpu\n"
    graph = tenside.text("show", "shared/m", "--graph")
    assert 'parameter "features"' in graph and "Constant(f32[" in graph
    assert tenside.json("import", path, "--name=shared/n")["program"]["name"] == "shared/n"
    assert tenside.text("rm", "shared/m") == "released 1 name\n"


def test_a_name_is_needed_and_is_under_shared_without_a_session(tenside, path):
    assert tenside.attempt("import", path).returncode == 2
    assert "--name must start with shared/" in tenside.error("import", path, "--name=m")
    assert "absent.onnx" in tenside.error("import", "absent.onnx", "--name=shared/m")


def test_a_check_needs_no_server_unless_it_names_a_device(tenside, tmp_path, path):
    nowhere = f"--server=unix://{tmp_path}/no-server"
    assert command("import", path, "--check", nowhere).stdout == SIGNATURE
    assert "cannot reach" in command("import", path, "--check", "--device=cpu", nowhere).stderr
    assert tenside.text("import", path, "--check", "--device=cpu", "--name=shared/m") == SIGNATURE
    assert tenside.text("ls") == ""


def test_a_check_lists_every_unsupported_op(tenside, tmp_path):
    nodes = [node("Levitate", ["x"], "a", "up"), node("Vanish", ["a"], "y", "away")]
    path = write(tmp_path / "m.onnx", model(nodes, [], [value("x", 2)], [value("y", 2)]))
    for flags in ([], ["--device=cpu"]):
        error = tenside.error("import", path, "--check", *flags)
        assert all(word in error for word in ["Levitate", '"up"', "Vanish", '"away"']), error


def test_a_model_flag_is_bound_before_the_server_listens(start, tmp_path, path):
    other = write(tmp_path / "other/onnx/model.onnx", filled(1))
    caller = start(f"--model=a={path}", f"--model=shared/b={other.parents[1]}")
    assert (logits(caller, "shared/a"), logits(caller, "shared/b")) == ([[10] * 3], [[5] * 3])


def test_a_bad_model_flag_stops_the_start(tmp_path, path):
    for flags, words in [
        (["--model=m"], "NAME=PATH"),
        ([f"--model=m={tmp_path}/absent"], '--model "shared/m"'),
        ([f"--model=m={path}"] * 2, "twice"),
    ]:
        done = command("serve", "--listen=127.0.0.1:0", *flags)
        assert done.returncode != 0 and done.stdout == "" and words in done.stderr


def test_a_preload_files_imports_come_before_its_runs(start, tmp_path, path):
    ones = {"dtype": "DTYPE_F32", "shape": [1, 4], "values": [1] * 4}
    preload = {
        "runs": [
            {"program": "shared/m", "inputs": {"features": ones}, "keep": {"logits": "shared/y"}}
        ],
        "imports": [{"volume": "v", "path": "model.onnx", "name": "shared/m"}],
    }
    write(tmp_path / "preload.json", json.dumps(preload).encode())
    flags = [f"--volume=v={tmp_path}", f"--preload={tmp_path}/preload.json"]
    caller = start(*flags)
    assert caller.download("shared/y").tolist() == [[10] * 3]
    call = step("call", "y", program="shared/m", arguments={"features": "x"})
    assert caller.fetch([call], {"x": ONES})[0].tolist() == [[10] * 3]

    write(path, b"")
    done = command("serve", "--listen=127.0.0.1:0", *flags)
    assert done.returncode == 1 and "imports[0]" in done.stderr


def test_the_page_on_models_runs(start, tmp_path, path):
    embedder(tmp_path / "minilm")
    [serving] = [text for _, text in blocks("docs/models.md", "shell") if "serve" in text]
    caller = start(*serve_flags(serving), cwd=tmp_path)
    assert '"embeddings": {' in follow("docs/models.md", caller.server, tmp_path)
    assert logits(caller, "shared/scorer") == [[10] * 3]
