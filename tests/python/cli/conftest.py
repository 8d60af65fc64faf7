import pytest
from commands import Commands


@pytest.fixture
def tenside(alone):
    """The commands, without a session, on a server of the test's own."""
    return Commands(alone, alone.server.address)
