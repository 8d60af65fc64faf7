import pytest
from conformance.conftest import quiet_arithmetic, servers  # noqa: F401


@pytest.fixture
def callers(servers):  # noqa: F811
    """One for each instruction set."""
    return servers.by_name.values()


@pytest.fixture
def caller(servers):  # noqa: F811
    """On the device under test, as is `session`."""
    return servers.first
