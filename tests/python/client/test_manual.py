"""What the client's documentation shows, runs."""

import inspect
import re

import ml_dtypes
import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal
from pages import blocks
from serving import ROOT, serve
from tiny_files import pixels, png, write_tokenizer


@pytest.mark.parametrize("page", ["docs/python.md", "clients/python/README.md"])
def test_the_snippets_run_in_order(page, tmp_path, monkeypatch):
    with serve(f"--volume=scratch={tmp_path},rw") as server:
        monkeypatch.setenv("TENSIDE_SERVER", server.address)
        monkeypatch.chdir(tmp_path)
        write_tokenizer(tmp_path)
        (tmp_path / "photo.png").write_bytes(png(pixels(30, 40)))
        names = {}
        for at, (_, snippet) in enumerate(blocks(page, "python")):
            snippet = snippet.replace("127.0.0.1:50051", server.address)
            exec(compile(snippet, f"{page}, snippet {at}", "exec"), names)


def test_the_manual_lists_every_op_function_and_no_other():
    rows = (ROOT / "docs/python.md").read_text().splitlines()
    for label, module in {"ts": ts, "ts.nn": ts.nn}.items():
        cells = [row.split("|")[3] for row in rows if row.startswith(f"| `{label}` |")]
        functions = {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}
        assert set(re.findall(r"`(\w+)`", " ".join(cells))) == functions - {"connect"}


def test_a_shared_search_from_upload_to_stored_program():
    embeddings, x, queries = normal(50, 32), normal(3, 32), normal(4, 32)
    with serve() as server, ts.connect(server.address) as client, client.session(device="cpu") as s:
        docs = s.upload(embeddings, name="shared/docs")
        y = ts.nn.softmax(s.upload(x) @ docs.T, dim=-1)
        assert (y.shape, y.dtype, y.strides) == ((3, 50), "f32", (50, 1))
        assert_same(y[:, :5].astype("bf16").numpy(), y.numpy()[:, :5].astype(ml_dtypes.bfloat16))
        raw = docs.astype("q8_0").tobytes()
        assert s.upload(raw, dtype="q8_0", shape=docs.shape).tobytes() == raw

        search = s.program(lambda q: ts.top_k(q @ s["shared/docs"].T, 10), name="shared/search")
        scores, ids = search(queries)
    want = queries @ embeddings.T
    assert_same([scores, ids], [-np.sort(-want)[:, :10], np.argsort(-want)[:, :10]])
