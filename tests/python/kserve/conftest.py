import pytest
from kserve.protocol import Client
from kserve.sample_models import model_flags, register_programs
from operating.conftest import collector, token_file  # noqa: F401
from serving import serve
from wire import connect


@pytest.fixture(scope="session")
def flags(tmp_path_factory):
    return ["--threads=2", *model_flags(tmp_path_factory.mktemp("models"))]


@pytest.fixture(scope="module")
def served(flags):
    """A caller on a server that has the sample models."""
    with serve(*flags) as server, connect(server.address) as caller:
        caller.server = server
        register_programs(caller)
        yield caller


@pytest.fixture
def client(served):
    return Client(served.channel)
