import pytest
import tenside as ts
from onnx_models.graphs import assert_agree, runtime_answer, runtime_session


@pytest.fixture(scope="module")
def client(server):
    with ts.connect(server.address, timeout=120) as connected:
        yield connected


@pytest.fixture
def s(client):
    with client.session() as session:
        yield session


@pytest.fixture
def path_of(tmp_path):
    """Saves a ModelProto, and gives its path. A path stays as it is."""

    def path_of(model):
        if not hasattr(model, "SerializeToString"):
            return model
        path = tmp_path / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    return path_of


@pytest.fixture
def check_against_runtime(s, path_of):
    """Imports a model and gives it, after comparing it with ONNX Runtime on each dict of inputs."""

    def check(model, *calls, tolerance=1e-4, optimised=True):
        path = path_of(model)
        imported = s.import_model(path, name="model")
        peer = runtime_session(path, optimised)
        assert calls
        for inputs in calls:
            assert_agree(imported(**inputs), runtime_answer(peer, inputs), tolerance)
        return imported

    return check
