import os
import subprocess
import sys

import pytest
import tenside as ts
from serving import BINARY, ROOT


@pytest.fixture
def s(server, device):
    with ts.connect(server.address) as client, client.session(device=device) as session:
        yield session


@pytest.fixture
def run_example():
    """Runs a script of examples/ as a user would, and gives its output."""
    folders = [BINARY.parent, os.path.dirname(sys.executable), os.environ["PATH"]]
    variables = {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(ROOT / "clients/python/src"),
    }

    def run(name, *arguments):
        command = [sys.executable] * name.endswith(".py") + [ROOT / "examples" / name, *arguments]
        return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=600)

    return run
