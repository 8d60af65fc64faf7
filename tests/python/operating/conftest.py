import contextlib

import pytest
from certificates import authority
from operating.collector import Collector

TOKENS = {
    "writer": "w" * 16,
    "writer, renewed": "W+/" * 8 + "==",
    "reader": "r" * 16,
    "other reader": "o" * 16,
}


@pytest.fixture
def token_file(tmp_path):
    lines = [
        f"indexer write {TOKENS['writer']}",
        f"indexer write {TOKENS['writer, renewed']}",
        f"search read {TOKENS['reader']}",
        f"ranker read {TOKENS['other reader']}",
    ]
    (tmp_path / "tokens").write_text("\n".join(lines))
    return tmp_path / "tokens"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def ca(tmp_path):
    return authority(tmp_path)


@pytest.fixture
def collector():
    with Collector() as running:
        yield running
