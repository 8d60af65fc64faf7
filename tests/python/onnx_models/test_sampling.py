"""The ops that draw random numbers have ONNX's distributions."""

import numpy as np
import pytest
from onnx_models.graphs import model_of, node, single_node

pytestmark = pytest.mark.ci

COUNT = 40_000
# Five standard errors of a mean, for a standard deviation of 1.
MARGIN = 5 / COUNT**0.5


@pytest.fixture
def draw(s, path_of):
    def draw(op, x, **attributes):
        model = single_node(op, {"x": x}, **attributes)
        return s.import_model(path_of(model), name="model")(x)["y"]

    return draw


def test_uniform(draw):
    y = draw("RandomUniformLike", np.zeros(COUNT, np.float32), low=2.0, high=3.0)
    assert 2 <= y.min() < 2.01 < 2.99 < y.max() < 3
    assert y.mean() == pytest.approx(2.5, abs=MARGIN * 12**-0.5)


def test_normal(draw):
    y = draw("RandomNormalLike", np.zeros(COUNT, np.float32), mean=-1.0, scale=3.0)
    assert [y.mean(), y.std()] == pytest.approx([-1, 3], abs=3 * MARGIN)


def test_bernoulli(draw):
    chances = np.array([0, 0.1, 0.7, 1], np.float32)
    y = draw("Bernoulli", np.tile(chances, (COUNT, 1)))
    assert y.mean(axis=0) == pytest.approx(chances, abs=MARGIN / 2)


def test_multinomial(draw):
    chances = np.array([[0.1, 0.6, 0.3], [0.5, 0.25, 0.25]], np.float32)
    y = draw("Multinomial", np.log(chances) + 4, sample_size=COUNT)
    shares = np.array([np.bincount(row) / COUNT for row in y])
    assert shares == pytest.approx(chances, abs=MARGIN / 2)


def test_two_nodes_without_a_seed_draw_different_numbers(s, path_of):
    x = np.zeros(COUNT, np.float32)
    nodes = [node("RandomNormalLike", "x", name) for name in "ab"]
    drawn = s.import_model(path_of(model_of(nodes, {"x": x}, "ab")), name="model")(x)
    assert abs(np.corrcoef(drawn["a"], drawn["b"])[0, 1]) < MARGIN
