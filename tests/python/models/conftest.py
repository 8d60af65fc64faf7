import os
import subprocess
import sys

import pytest
import tenside as ts
from pages import CHECKOUT
from serving import ROOT


@pytest.fixture
def s(server, device):
    with ts.connect(server.address) as client, client.session(device=device) as session:
        yield session


@pytest.fixture
def run_example():
    """Runs a script of examples/ as a user would, and gives its output."""

    def run(name, *arguments):
        command = [sys.executable] * name.endswith(".py") + [ROOT / "examples" / name, *arguments]
        return subprocess.check_output(command, env=os.environ | CHECKOUT, text=True, timeout=600)

    return run
