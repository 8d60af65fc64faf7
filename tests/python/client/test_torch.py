"""`tenside.nn` reads its arguments as torch.nn.functional does."""

import inspect

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal

pytestmark = pytest.mark.ci

X, IMAGE, G = normal(2, 4, 6), normal(2, 4, 7, 8), normal(6)
Q, K = normal(2, 4, 3, 6), normal(2, 2, 5, 6)

# Positional wherever PyTorch allows it, so that the order of the parameters is under test too.
CALLS = [
    ("leaky_relu", (X,), {}),
    ("elu", (X,), {}),
    ("softmax", (X, 1), {}),
    ("layer_norm", (X, [6], G, -G, 0.1), {}),
    ("layer_norm", (X, (4, 6)), {}),
    ("rms_norm", (X / 3000, [6], G), {}),
    ("batch_norm", (X, G[:4], G[:4] ** 2, G[2:], G[1:5], False, 0.5, 0.1), {}),
    ("normalize", (X,), {}),
    ("normalize", (X, 3, -1, 2.0), {}),
    ("linear", (X, normal(5, 6), normal(5)), {}),
    ("linear", (X, G), {}),
    ("linear", (G, G, np.array(G[0])), {}),
    ("embedding", (np.array([[3, 0]]), X[0]), {}),
    ("scaled_dot_product_attention", (Q, K, -K, None, 0.0, True), {"enable_gqa": True}),
    ("scaled_dot_product_attention", (Q, Q, -Q, normal(3, 3)), {"scale": 0.2}),
    ("scaled_dot_product_attention", (Q[0, 0], K[0, 0], K[1, 1], normal(3, 5) > -1), {}),
    ("scaled_dot_product_attention", (Q, K[0, 0], K[1, 1], None, 0.0, True), {}),
    ("conv1d", (X, normal(6, 2, 3), G, 2, 1, 2, 2), {}),
    ("conv2d", (IMAGE, normal(6, 4, 2, 4), G, 1, "same", (3, 1)), {}),
    ("conv2d", (IMAGE[0], normal(6, 4, 2, 4)), {"padding": "valid", "stride": (2, 3)}),
    ("max_pool1d", (X, 2, 3, 1, 2, True), {}),
    ("max_pool2d", (IMAGE, (2, 3)), {}),
    ("avg_pool1d", (X, 3, 2, 1, True, False), {}),
    ("avg_pool2d", (IMAGE, 3, 2, 1, True), {}),
    ("pad", (IMAGE, (1, 2, 3, 0), "reflect"), {}),
    ("pad", (X, (0, 1, 0, 0, 2, 0), "constant", -1.5), {}),
    ("interpolate", (IMAGE, 5), {}),
    ("interpolate", (IMAGE, (3, 11), None, "nearest-exact"), {}),
    ("interpolate", (IMAGE, None, (1.5, 0.6), "bilinear", False), {}),
    ("interpolate", (IMAGE, (3, 4), None, "bicubic", None, None, True), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_the_same_call_gives_the_same_answer(s, name, args, kwargs):
    import torch

    args = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args]
    want = getattr(torch.nn.functional, name)(*args, **kwargs)
    assert_same(getattr(ts.nn, name)(*args, **kwargs), want.numpy())


def test_parameters_have_pytorchs_names():
    import torch

    compared = 0
    for name in ts.nn.__all__:
        theirs = getattr(torch.nn.functional, name, None)
        if inspect.isfunction(theirs) and "args" not in inspect.signature(theirs).parameters:
            ours = inspect.signature(getattr(ts.nn, name)).parameters.values()
            names = [p.name for p in ours if p.kind is not p.KEYWORD_ONLY]
            assert names == list(inspect.signature(theirs).parameters)[: len(names)], name
            compared += 1
    assert compared >= 10


def test_a_bfloat16_tensor_uploads_as_its_bytes(s):
    import torch

    t = torch.from_numpy(X).bfloat16()
    x = s.upload(t.view(torch.uint8), dtype="bf16", shape=t.shape)
    assert_same(x.astype("f32"), t.float().numpy())
