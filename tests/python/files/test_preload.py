import json
import os
import subprocess

import numpy as np
import pytest
import tenside as ts
from files.samples import sample
from serving import BINARY, ROOT
from wire import decode

DOCS, QUERIES = sample(50, 32) - 50, sample(3, 32, seed=1)
# Stays as it is: it stands for what users have stored.
VERSION_1 = (ROOT / "tests/python/files/preload_v1.json").read_text()


@pytest.fixture
def flags(tmp_path):
    np.save(tmp_path / "docs.npy", DOCS)
    return f"--volume=models={tmp_path}", f"--preload={tmp_path / 'preload.json'}"


def best_rows(caller, result):
    return decode(caller.run(inputs={"q": QUERIES}, program="shared/search").outputs[result])


def in_camel_case(text):
    for name in ("format_version", "transpose_b", "top_k"):
        first, second = name.split("_")
        text = text.replace(name, first + second.title())
    return text


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1.encode(),
        in_camel_case(VERSION_1).encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.replace("  ", "\t").rstrip().encode(),
    ],
    ids=["clean", "camel case", "windows", "tabs"],
)
def test_weights_and_programs_are_there_at_the_first_call(start, flags, tmp_path, content):
    (tmp_path / "preload.json").write_bytes(content)
    unit = DOCS / np.linalg.norm(DOCS, axis=1, keepdims=True)
    want = np.argsort(-QUERIES @ unit.T)[:, :3]
    assert best_rows(start(*flags), "rows").tolist() == want.tolist()


def test_a_traced_program_is_exported_for_it(start, flags, tmp_path, server):
    with ts.connect(server.address) as client, client.session() as s:
        s.upload(DOCS, name="shared/docs")
        search = s.program(
            lambda q: ts.top_k((q + np.ones(32, np.float32)) @ s["shared/docs"].T, 3)
        )
        program = json.loads(search.to_json(name="shared/search"))
        s.release(prefix="shared/docs")
    load = {"volume": "models", "path": "docs.npy", "prefix": "shared/"}
    (tmp_path / "preload.json").write_text(json.dumps({"loads": [load], "programs": [program]}))
    caller = start(flags[0], env=os.environ | {"TENSIDE_PRELOAD": str(tmp_path / "preload.json")})
    want = np.argsort(-(QUERIES + 1) @ DOCS.T)[:, :3]
    assert best_rows(caller, "indices").tolist() == want.tolist()


@pytest.mark.parametrize(
    ("content", "naming"),
    [
        (VERSION_1.replace("docs.npy", "absent.npy").encode(), "loads[0]"),
        (VERSION_1.replace('"shared/search"', '"search"').encode(), "programs[0]"),
        (VERSION_1.replace('"prefix"', '"prefx"').encode(), "prefx"),
        (VERSION_1.replace('"rows"]\n', '"rows"],\n').encode(), "line "),
        (VERSION_1.encode("utf-16"), "UTF-8"),
        (b'{"format_version": 2, "novelties": []}', "format version 2"),
        (b"", "line 1"),
    ],
    ids=["no file", "not shared", "typo", "trailing comma", "utf-16", "newer", "empty"],
)
def test_a_bad_file_stops_the_start_and_names_the_cause(flags, tmp_path, content, naming):
    (tmp_path / "preload.json").write_bytes(content)
    command = [BINARY, "serve", "--listen=127.0.0.1:0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout) == (1, "")
    assert "preload.json" in done.stderr and naming in done.stderr
