"""Runs a page of the manual as its reader would."""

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
    """
    script = ["import subprocess"]
    for language, text in blocks(page, "sh", "python"):
        shell = f"subprocess.run(['bash', '-e', '-o', 'pipefail', '-c', {text!r}], check=True)"
        script.append(shell if language == "sh" else text)
    (folder / "page.py").write_text("\n".join([*script, then]))
    variables = os.environ | variables | {"TENSIDE_SERVER": server.address}
    command = ["python", "-u", "page.py"]
    output = subprocess.check_output(command, cwd=folder, env=variables, text=True, timeout=600)
    for shown in re.findall(r"^```text\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        assert shown in output, output
    return output
