import pytest
from serving import serve


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the op suites run")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def server():
    """One server with default flags. Tests that share it clean up what they bind under shared/."""
    with serve() as running:
        yield running
