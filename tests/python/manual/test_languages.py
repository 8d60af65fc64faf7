"""The Go, Java and Node examples, run by their own commands, print Python's and NumPy's answers."""

import functools
import json
import os
import re
import subprocess

import numpy as np
import pytest
import tenside as ts
from pages import assert_is_readme_answer, follow
from serving import BINARY, ROOT, serve

pytestmark = pytest.mark.ci

GUIDE = "docs/getting-started.md"
ROWS, WIDTH, QUERIES = 4096, 384, 300
ARGUMENT = {"go": "{}", "java": "-Dexec.args={}", "node": "{}"}
STREAMING = {
    "go": "go/stream/stream.go",
    "java": "java/src/main/java/Stream.java",
    "node": "node/stream.js",
}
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
def server(tmp_path_factory):
    """A server on both transports, as the guide leaves it. It has the README's model too."""
    folder = tmp_path_factory.mktemp("guide")
    with serve(listen=["127.0.0.1:0", f"unix://{folder}/s"]) as running:
        follow(GUIDE, running, folder)
        yield running


def in_example(language, command):
    options = {"cwd": ROOT / "examples" / language, "env": os.environ | {"PATH": PATH}}
    return subprocess.check_output(command, text=True, timeout=900, **options)


def readme_request():
    return re.search(
        r"^grpcurl -plaintext -d '(.*?)'", (ROOT / "README.md").read_text(), re.M | re.S
    )[1]


def run_example(language, command, address):
    command += " " + ARGUMENT[language].format(address)
    return in_example(language, ["sh", "-c", command]).strip().splitlines()


def guide_command(language):
    return re.search(rf"\(\.\./examples/{language}\) \| `(.*?)`", (ROOT / GUIDE).read_text())[1]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("language", ARGUMENT)
def test_an_example_gets_the_guides_answer(server, language, transport):
    address = server.addresses[transport == "unix"]
    lines = run_example(language, guide_command(language), address)
    with ts.connect(server.address) as client:
        texts, scores = client.get_program("shared/ask")("I forgot my password", 2).values()
    assert len(texts) == 2
    assert lines[-2:] == [f"{score:.1f} {text}" for score, text in zip(scores, texts, strict=True)]


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("language", ARGUMENT)
def test_an_example_uploads_searches_downloads_and_reads_a_reason(
    start, tmp_path, language, transport
):
    caller = start(listen=["127.0.0.1:0" if transport == "tcp" else f"unix://{tmp_path}/s"])
    source = (ROOT / "examples" / STREAMING[language]).read_text()
    command = re.search(r"((?:buf|mvn|npm) .*?) \[", source)[1]
    *answers, refusal = run_example(language, command, caller.server.address)[-4:]
    assert answers == expected()
    assert refusal.startswith("a narrow query: INVALID_SHAPE: ") and "f32[1,2]" in refusal
    assert caller.call("GetServerInfo").session_count == 0


def test_the_node_examples_client_takes_the_readmes_request(server):
    """Go and Java use generated types, in which a misspelt field does not compile."""
    source = (ROOT / "examples/node/search.js").read_text()
    setup = source[: source.index("const request")].replace("import.meta.dirname", "process.cwd()")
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
