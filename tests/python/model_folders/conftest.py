import pytest
import tenside as ts
from gpu.conftest import driver, on_lavapipe  # noqa: F401


@pytest.fixture
def s(server):
    with ts.connect(server.address, timeout=600) as client, client.session() as session:
        yield session


@pytest.fixture
def refusal(s):
    """The reason and the message of an import that fails."""

    def refusal(path):
        with pytest.raises((ts.Error, FileNotFoundError)) as caught:
            s.import_model(path)
        return f"{getattr(caught.value, 'reason', 'FILE_NOT_FOUND')}: {caught.value}"

    return refusal
