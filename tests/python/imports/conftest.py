import grpc
import pytest
import tenside as ts
from commands import Commands
from wire import reason_of


@pytest.fixture
def served(start, tmp_path):
    """A caller on a new server, whose volume `v` is the test's folder."""
    return start("--threads=2", f"--volume=v={tmp_path}")


@pytest.fixture
def client(served):
    with ts.connect(served.server.address, timeout=120) as connected:
        yield connected


@pytest.fixture
def s(client):
    with client.session() as session:
        yield session


@pytest.fixture
def tenside(served):
    return Commands(served, served.server.address)


@pytest.fixture(params=["volume", "python", "command"])
def attempt(request, served, s, tenside, tmp_path):
    """Imports a path as `shared/m` in each of the ways. Gives the error's text, or None."""

    def from_volume(path):
        try:
            served.call("Import", volume="v", path=str(path.relative_to(tmp_path)), name="shared/m")
        except grpc.RpcError as error:
            return f"{error.details()} ({reason_of(error)})"

    def from_python(path):
        try:
            s.import_model(path, "shared/m")
        except ts.Error as error:
            return f"{error} ({error.reason})"
        except FileNotFoundError as error:
            return f"{error} (FILE_NOT_FOUND)"

    def from_command(path):
        return tenside.attempt("import", path, "--name=shared/m").stderr or None

    return {"volume": from_volume, "python": from_python, "command": from_command}[request.param]
