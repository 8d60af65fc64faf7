import contextlib

import numpy as np
import pytest
import wire
from conformance.runner import Servers
from serving import serve

# The sets that a machine has beside its best one.
LESSER = {
    "avx512": ["avx2", "portable"],
    "avx2": ["portable"],
    "neon": ["portable"],
    "portable": [],
}


@pytest.fixture(scope="session")
def servers(device):
    with contextlib.ExitStack() as stack:

        def start(threads, *flags):
            server = stack.enter_context(serve("--device", device, "--threads", threads, *flags))
            return stack.enter_context(wire.connect(server.address))

        first = start(3)
        best = first.call("GetServerInfo").instruction_set
        by_name = {best if device == "cpu" else device: first}
        for name in LESSER[best] if device == "cpu" else []:
            by_name[name] = start(2, "--max-instruction-set", name)
            assert by_name[name].call("GetServerInfo").instruction_set == name
        yield Servers(by_name, start(1))


@pytest.fixture(autouse=True)
def quiet_arithmetic():
    """Overflow and NaN are part of the references."""
    with np.errstate(all="ignore"):
        yield
