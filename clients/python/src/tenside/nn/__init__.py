"""The neural-network ops, with the names and arguments of `torch.nn.functional`.

`attention`, `rope` and `lstm_cell` are Tenside's own, as are the keyword-only arguments of
`linear`, `embedding` and the convolutions.
"""

from tenside.nn._layers import (
    attention,
    batch_norm,
    elu,
    embedding,
    embedding_bag,
    gelu,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    lstm_cell,
    normalize,
    relu,
    rms_norm,
    rope,
    scaled_dot_product_attention,
    sigmoid,
    silu,
    softmax,
)
from tenside.nn._spatial import (
    avg_pool1d,
    avg_pool2d,
    conv1d,
    conv2d,
    interpolate,
    max_pool1d,
    max_pool2d,
    pad,
)

__all__ = [
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "elu",
    "embedding",
    "embedding_bag",
    "gelu",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "lstm_cell",
    "max_pool1d",
    "max_pool2d",
    "normalize",
    "pad",
    "relu",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
]
