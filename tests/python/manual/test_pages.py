"""The snippets of the pages on the command line and on files run as they are written."""

import json

import numpy as np
from files.samples import sample
from pages import blocks, follow, serve_flags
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
