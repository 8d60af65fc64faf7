"""The snippets of the pages on the command line, debugging and files run as they are written."""

import json
import os
import subprocess

import numpy as np
from files.samples import sample
from pages import CHECKOUT, blocks, follow, serve_flags
from safetensors.numpy import save_file


def test_the_command_lines_tour(alone, tmp_path):
    weight = np.arange(100, dtype=np.float32).reshape(10, 10) / 4
    save_file({"pooler.dense.weight": weight}, tmp_path / "model.safetensors")
    np.save(tmp_path / "query.npy", -np.eye(10, dtype=np.float32)[0])
    [(_, program)] = blocks("docs/command-line.md", "json")
    (tmp_path / "search.json").write_text(program)

    output = follow("docs/command-line.md", alone.server, tmp_path)
    answer, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert answer["outputs"]["rows"]["intValues"] == ["0", "1", "2"]
    assert np.array_equal(np.load(tmp_path / "w.npy"), weight)
    assert output.endswith("released 1 name\n")


def test_finding_a_nan_and_profiling(alone, tmp_path):
    page = blocks("docs/monitoring.md", "python", "sh", "text")
    program, stop, error, fetch, profile = (text for _, text in page)
    (tmp_path / "model.py").write_text(program)
    variables = os.environ | CHECKOUT | {"TENSIDE_SERVER": alone.server.address}

    def shell(line):
        options = dict(cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60)
        return subprocess.run(line, shell=True, **options)

    assert shell("python model.py").returncode == 0
    assert shell(stop).stderr == error
    assert json.loads(shell(fetch).stdout)["outputs"]["t2"]["values"] == [-2]
    assert "model.py:6" in shell(profile).stdout
    assert json.loads((tmp_path / "score.json").read_text())["traceEvents"]


def test_the_file_pages_volumes_and_preload(start, tmp_path):
    for folder in ("models", "scratch"):
        (tmp_path / folder).mkdir()
    docs, query = sample(20, 8), sample(8, seed=1)
    np.save(tmp_path / "models/docs.npy", docs)
    [(_, command), (_, preload)] = blocks("docs/files.md", "shell", "json")
    (tmp_path / "preload.json").write_text(preload)
    flags = serve_flags(command.replace("=/", f"={tmp_path}/"))

    caller = start(*flags, f"--preload={tmp_path}/preload.json")
    caller.upload("shared/q", query)
    outputs = caller.call("Run", program="shared/search", arguments={"q": "shared/q"}).outputs
    want = np.argsort(-docs @ query / np.linalg.norm(docs, axis=1))[:3]
    assert np.array_equal(np.frombuffer(outputs["rows"].data, np.int64), want)
    caller.call("Save", volume="scratch", path="q.npy", tensors={"q": "shared/q"})
    assert np.array_equal(np.load(tmp_path / "scratch/q.npy"), query)
