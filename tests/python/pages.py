"""Runs a page of the manual as its reader would."""

import json
import os
import re
import shlex
import subprocess
import sys

from serving import BINARY, ROOT

# The binary, the Python packages and the client that the tests themselves use.
CHECKOUT = {
    "PATH": os.pathsep.join(
        [str(BINARY.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
    ),
    "PYTHONPATH": str(ROOT / "clients/python/src"),
}


def blocks(page, *languages):
    """The language and the text of each block in these languages."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    chosen = [(language, text) for language, text in found if language in languages]
    assert chosen
    return chosen


def serve_flags(text):
    """The flags of a block that is one `tenside serve`."""
    program, command, *flags = shlex.split(text.replace("\\\n", ""))
    assert (program, command) == ("tenside", "serve")
    return flags


def follow(page, server, folder, variables=CHECKOUT, then=""):
    """Runs the `sh` and `python` blocks in order, and `then`, in one process. Gives its output.

    The `text` blocks must be in that output. `shell` blocks install or start things, and are left.
    The server's address takes the place of the default one.
    """
    script = ["import subprocess"]
    for language, text in blocks(page, "sh", "python"):
        text = text.replace("127.0.0.1:50051", server.address) if language == "sh" else text
        shell = f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {text!r}], check=True)"
        script.append(shell if language == "sh" else text)
    (folder / "page.py").write_text("\n".join([*script, then]))
    variables = os.environ | variables | {"TENSIDE_SERVER": server.address}
    command = ["python", "-u", "page.py"]
    output = subprocess.check_output(command, cwd=folder, env=variables, text=True, timeout=600)
    for shown in re.findall(r"^```text\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        assert shown in output, output
    return output


def in_readme(opening):
    return next(text for _, text in blocks("README.md", "sh") if text.startswith(opening))


def download_readme_model(folder):
    """Runs the README's download in a folder. Gives the flags with which it serves the model."""
    variables = os.environ | CHECKOUT
    subprocess.run(in_readme("hf download"), shell=True, check=True, cwd=folder, env=variables)
    return serve_flags(in_readme("cargo run").replace("cargo run --release --", "tenside"))


def assert_is_readme_answer(shape, values):
    """The README shows the shape of its answer, and the first digits of the first values."""
    [(_, shown)] = blocks("README.md", "json")
    answer = json.loads(shown.replace(", ...]", "]"))["outputs"]["embeddings"]
    assert list(map(int, shape)) == list(map(int, answer["shape"]))
    assert len(values) == 2 * 384
    first = zip(answer["values"], values, strict=False)
    assert max(abs(rounded - value) for rounded, value in first) < 1e-4
