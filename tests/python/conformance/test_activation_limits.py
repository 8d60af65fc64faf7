"""Each activation gives its limits at the infinities, alone and as the epilogue of a product."""

import numpy as np
import pytest
from conformance.dtypes import wide
from wire import step

INF = np.inf
# The op, its fields, and its limits at -infinity and at infinity.
ACTIVATIONS = {
    "gelu": ("gelu", {}, 0, INF),
    "gelu_tanh": ("gelu", dict(approximate=True), 0, INF),
    "silu": ("silu", {}, 0, INF),
    "relu": ("relu", {}, 0, INF),
    "leaky_relu": ("leaky_relu", {}, -INF, INF),
    "flat_leaky_relu": ("leaky_relu", dict(negative_slope=0.0), 0, INF),
    "elu": ("elu", dict(alpha=2.0), -2, INF),
    "sigmoid": ("sigmoid", {}, 0, 1),
    "tanh": ("tanh", {}, -1, 1),
    "erf": ("erf", {}, -1, 1),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_limits(servers, float_draws, activation):
    op, fields, below, above = ACTIVATIONS[activation]
    alone = [step(op, "y", input="x", **fields)]
    after_product = [step("matmul", "x", a="ones", b="x"), *alone]
    wanted = np.tile([below, above, np.nan], 23)
    for draw in float_draws:
        inputs = {"x": draw.of([[-INF, INF, np.nan] * 23]), "ones": draw.of(np.ones((20, 1)))}
        for caller in servers.by_name.values():
            for steps in (alone, after_product):
                [y] = caller.fetch(steps, inputs)
                np.testing.assert_array_equal(wide(y), np.broadcast_to(wanted, y.shape))
