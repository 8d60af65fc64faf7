"""Seeded random settings and inputs, for models whose batch and spatial lengths vary."""

import numpy as np


class Draws:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def ints(self, low, high, count):
        """`high` is included."""
        return self.random.integers(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def images(self, channels, rank, low=8, high=13):
        """Inputs for two calls, with different batches and other lengths."""
        return [{"x": self.floats(n, channels, *self.ints(low, high, rank))} for n in (1, 2)]


def varying(channels, rank):
    """The `shapes` of a model that takes any of `Draws.images`."""
    return {"x": ["batch", channels, *(f"length{axis}" for axis in range(rank))]}
