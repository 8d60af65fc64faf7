import pytest
from rows import Rows, column


@pytest.fixture(params=["docs", "shared/docs"])
def docs(request, session):
    """An empty table, in a session and under shared/."""
    columns = [column("vector", "f32", 4), column("team", "i32"), column("text", "string")]
    yield Rows.create(session, request.param, *columns)
    session.call("Release", names=[request.param])
