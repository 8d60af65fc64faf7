"""The Go, Java and Node examples, run by the guide's commands, print NumPy's answers."""

import functools
import os
import re
import subprocess

import numpy as np
import pytest
from serving import ROOT

pytestmark = pytest.mark.ci

ROWS, WIDTH, QUERIES = 4096, 384, 300
ARGUMENT = {"go": "{}", "java": "-Dexec.args={}", "node": "{}"}
PATH = f"{ROOT}/.tools/languages/bin:{ROOT}/.tools/programs/bin:{os.environ['PATH']}"


@functools.cache
def expected():
    state, values = 1, []
    for _ in range(ROWS * WIDTH):
        state = (state * 1664525 + 1013904223) % 2**32
        values.append(state)
    table = (np.uint32(values).view(np.int32) >> 28).astype(np.float32).reshape(ROWS, WIDTH)
    scores = table[:QUERIES] @ table.T
    assert min(table.nbytes, scores.nbytes) > 4 << 20
    return [
        f"uploaded {table.nbytes} bytes",
        "nearest to row 0: {} {} {}".format(*np.argsort(-scores[0], kind="stable")),
        f"downloaded {scores.size} scores, the last {scores[-1, -1]:.0f}",
    ]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("language", ARGUMENT)
def test_an_example_uploads_searches_downloads_and_reads_a_reason(
    start, tmp_path, language, transport
):
    caller = start(listen=["127.0.0.1:0" if transport == "tcp" else f"unix://{tmp_path}/s"])
    guide = (ROOT / "docs/getting-started.md").read_text()
    command = re.search(rf"\(\.\./examples/{language}\) \| `(.*?)`", guide)[1]
    command += " " + ARGUMENT[language].format(caller.server.address)
    options = {"cwd": ROOT / "examples" / language, "env": os.environ | {"PATH": PATH}}
    output = subprocess.check_output(["sh", "-c", command], text=True, timeout=900, **options)

    *answers, refusal = output.strip().splitlines()[-4:]
    assert answers == expected()
    assert refusal.startswith("a narrow query: INVALID_SHAPE: ") and "f32[1,2]" in refusal
    assert caller.call("GetServerInfo").session_count == 0
