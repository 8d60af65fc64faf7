"""The Go, Java and Node examples, run by the guide's commands, print NumPy's answers."""

import functools
import json
import os
import re
import subprocess

import numpy as np
import pytest
from pages import assert_is_readme_answer, download_readme_model
from serving import BINARY, ROOT

pytestmark = pytest.mark.ci

ROWS, WIDTH, QUERIES = 4096, 384, 300
TEXTS = ["A cat sat on the mat.", "A kitten naps at the café. 🐈"]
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the README's model is."""
    return tmp_path_factory.mktemp("readme")


@pytest.fixture(scope="module")
def flags(folder):
    return download_readme_model(folder)


@pytest.fixture
def server(start, folder, flags):
    return start(*flags, cwd=folder).server


def in_example(language, command):
    options = {"cwd": ROOT / "examples" / language, "env": os.environ | {"PATH": PATH}}
    return subprocess.check_output(command, text=True, timeout=900, **options)


def readme_request():
    return re.search(
        r"^grpcurl -plaintext -d '(.*?)'", (ROOT / "README.md").read_text(), re.M | re.S
    )[1]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("language", ARGUMENT)
def test_an_example_embeds_uploads_searches_downloads_and_reads_a_reason(
    start, folder, flags, tmp_path, language, transport
):
    listen = ["127.0.0.1:0" if transport == "tcp" else f"unix://{tmp_path}/s"]
    caller = start(*flags, listen=listen, cwd=folder)
    guide = (ROOT / "docs/getting-started.md").read_text()
    command = re.search(rf"\(\.\./examples/{language}\) \| `(.*?)`", guide)[1]
    command += " " + ARGUMENT[language].format(caller.server.address)
    output = in_example(language, ["sh", "-c", command])

    likeness, *answers, refusal = output.strip().splitlines()[-5:]
    texts = {"texts": {"string_values": TEXTS}}
    embedded = caller.call("Run", program="shared/embed", inputs=texts, as_values=True)
    first, second = np.reshape(embedded.outputs["embeddings"].values, (2, -1))
    assert likeness == f"the two texts have a cosine of {first @ second:.3f}"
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
    answer = json.loads(in_example("node", node))["outputs"]["embeddings"]
    assert_is_readme_answer(answer["shape"], answer["values"])
    assert answer["dtype"] == "DTYPE_F32"


def test_the_command_line_takes_the_readmes_request(server):
    command = [BINARY, "run", "-", f"--server={server.address}"]
    reply = subprocess.check_output(command, input=readme_request(), text=True)
    answer = json.loads(reply)["outputs"]["embeddings"]
    assert_is_readme_answer(answer["shape"], answer["values"])
