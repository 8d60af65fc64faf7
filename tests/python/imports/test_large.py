"""Models of hundreds of megabytes, and external data past 2 GiB."""

import numpy as np
import pytest
from imports.onnx_files import external, model, node, tensor, value, write

pytestmark = pytest.mark.verify

WIDTH = 2048
LAYERS = 30


@pytest.fixture
def half_a_gigabyte(tmp_path):
    names = ["x", *map(str, range(LAYERS - 1)), "y"]
    nodes = [node("MatMul", [names[nth], f"w{nth}"], names[nth + 1]) for nth in range(LAYERS)]
    weights = [
        tensor(f"w{nth}", np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1) * (-1) ** nth)
        for nth in range(LAYERS)
    ]
    contents = model(nodes, weights, [value("x", "n", WIDTH)], [value("y", "n", WIDTH)])
    path = write(tmp_path / "model.onnx", contents)
    yield path
    path.unlink()


def test_500_mb_take_at_most_1_3_times_their_size(attempt, served, s, half_a_gigabyte):
    assert attempt(half_a_gigabyte) is None
    assert 500e6 < served.server.memory("VmHWM") < 1.3 * half_a_gigabyte.stat().st_size
    x = np.arange(WIDTH, dtype=np.float32)[None]
    assert np.array_equal(s.get_program("shared/m")(x)["y"], -np.roll(x, LAYERS))


def test_external_data_may_lie_past_2_gib_and_be_larger(attempt, s, tmp_path):
    rows = (1 << 19) + 1
    table_bytes = 4096 * rows
    weights = [external("table", (rows, 1024), "data"), external("b", (1024,), "data", table_bytes)]
    nodes = [
        node("Cast", ["x"], "ids", to=7),
        node("Gather", ["table", "ids"], "found"),
        node("Add", ["found", "b"], "y"),
    ]
    contents = model(nodes, weights, [value("x", "n")], [value("y", "n", 1024)])
    last_row = np.arange(1024, dtype=np.float32)
    # All before the last row is a hole in the file.
    with (tmp_path / "data").open("wb") as data:
        data.seek(table_bytes - 4096)
        data.write(last_row.tobytes() + np.ones(1024, np.float32).tobytes())
    assert attempt(write(tmp_path / "model.onnx", contents)) is None
    found = s.get_program("shared/m")([0, rows - 1])["y"]
    assert np.array_equal(found, [np.ones(1024), last_row + 1])
