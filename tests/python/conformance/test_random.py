"""Random tensors have their distribution, and one stream for a seed."""

import math

import numpy as np
import pytest
from wire import step

COUNT = 200_000


def draw(caller, op, shape=(COUNT,), **fields):
    return caller.fetch([step(op, "y", shape=shape, **fields)])[0]


def distance(values, cdf):
    """The Kolmogorov-Smirnov statistic, scaled so that 2 is passed once in 1,500 draws."""
    return np.abs(cdf(np.sort(values)) - np.arange(COUNT) / COUNT).max() * math.sqrt(COUNT)


def test_values_follow_their_distribution(servers):
    uniform = draw(servers.first, "random_uniform", seed=1, low=-1, high=3)
    assert distance(uniform, lambda x: (x + 1) / 4) < 2
    normal = draw(servers.first, "random_normal", seed=1, mean=5, std=2)
    assert distance(normal, np.vectorize(lambda x: math.erfc((5 - x) / 2 / math.sqrt(2)) / 2)) < 2


@pytest.mark.parametrize("op", ["random_uniform", "random_normal"])
def test_neighbours_and_seeds_are_unrelated(servers, op):
    a, b, c = (draw(servers.first, op, seed=seed) for seed in (0, 1, 2**32))
    correlations = np.corrcoef([a, np.roll(a, 1), b, c])[np.triu_indices(4, 1)]
    assert np.abs(correlations).max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("op", ["random_uniform", "random_normal"])
def test_an_element_depends_on_the_seed_and_its_index_alone(servers, op):
    whole = draw(servers.first, op, seed=5)
    np.testing.assert_array_equal(draw(servers.single_threaded, op, seed=5), whole)
    np.testing.assert_array_equal(draw(servers.first, op, (7, 11), seed=5).ravel(), whole[:77])
    for caller in servers.by_name.values():
        np.testing.assert_allclose(draw(caller, op, seed=5), whole, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(draw(servers.first, op, seed=5, dtype="f64"), whole, atol=1e-4)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 0), (0.1, 0.3)])
def test_rounding_never_takes_a_uniform_value_out_of_its_range(servers, dtype, low, high):
    values = draw(servers.first, "random_uniform", dtype=dtype, low=low, high=high).astype(float)
    assert low <= values.min() and values.max() < high
