"""The Go, Java and Node examples, run by the guide's commands, print NumPy's answers."""

import functools
import json
import os
import re
import subprocess

import numpy as np
import pytest
from serving import BINARY, ROOT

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


def in_example(language, command):
    options = {"cwd": ROOT / "examples" / language, "env": os.environ | {"PATH": PATH}}
    return subprocess.check_output(command, text=True, timeout=900, **options)


def readme_request():
    return re.search(
        r"^grpcurl -plaintext -d '(.*?)'", (ROOT / "README.md").read_text(), re.M | re.S
    )[1]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("language", ARGUMENT)
def test_an_example_uploads_searches_downloads_and_reads_a_reason(
    start, tmp_path, language, transport
):
    caller = start(listen=["127.0.0.1:0" if transport == "tcp" else f"unix://{tmp_path}/s"])
    guide = (ROOT / "docs/getting-started.md").read_text()
    command = re.search(rf"\(\.\./examples/{language}\) \| `(.*?)`", guide)[1]
    command += " " + ARGUMENT[language].format(caller.server.address)
    output = in_example(language, ["sh", "-c", command])

    *answers, refusal = output.strip().splitlines()[-4:]
    assert answers == expected()
    assert refusal.startswith("a narrow query: INVALID_SHAPE: ") and "f32[1,2]" in refusal
    assert caller.call("GetServerInfo").session_count == 0


def test_the_node_examples_client_takes_the_readmes_request(server):
    """Go and Java use generated types, in which a misspelt field does not compile."""
    source = (ROOT / "examples/node/search.js").read_text()
    setup = source[: source.index("const headers")].replace("import.meta.dirname", "process.cwd()")
    call = f"""
        const reply = await promisify(client.Run).call(client, {readme_request()});
        console.log(JSON.stringify(reply));
        client.close();"""
    in_example("node", ["npm", "ci"])
    node = ["node", "--input-type=module", "--eval", setup + call, "search.js", server.address]
    product = json.loads(in_example("node", node))["outputs"]["y"]
    assert product["values"] == [5, 11, 11, 25]
    assert (product["dtype"], product["shape"]) == ("DTYPE_F32", [2, 2])


def test_the_command_line_takes_the_readmes_request(server):
    command = [BINARY, "run", "-", f"--server={server.address}"]
    reply = subprocess.check_output(command, input=readme_request(), text=True)
    assert json.loads(reply)["outputs"]["y"]["values"] == [5, 11, 11, 25]
