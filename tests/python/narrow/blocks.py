"""Block tensors for tests, and what the `gguf` package makes of them."""

import gguf
import numpy as np
from wire import raw, step

SMALL = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1")
SEARCHED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
BLOCKS = (*SMALL, *SEARCHED, "q8_k")
# The `gguf` package decodes these, and encodes those of 32.
KNOWN_TO_GGUF = tuple(dtype for dtype in BLOCKS if dtype not in ("q8_1", "q8_k"))


def ggml_type(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def encoded(caller, array, dtype):
    """The server's encoding of an array, as a TensorData."""
    steps = [step("to_dtype", "y", input="x", dtype=dtype)]
    return caller.run(steps, {"x": array}, fetch=["y"], max_fetch_bytes=64 << 20).outputs["y"]


def decoded(caller, tensor, dtype="f32"):
    steps = [step("to_dtype", "y", input="x", dtype=dtype)]
    return caller.fetch(steps, {"x": tensor}, max_fetch_bytes=64 << 20)[0]


def random_blocks(dtype, rows, columns):
    """Any bytes, and their values by the `gguf` package. Some scales are NaN or infinite."""
    length, size = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]
    data = np.random.default_rng(7).integers(0, 256, (rows, columns // length * size), np.uint8)
    with np.errstate(all="ignore"):
        return raw(dtype, (rows, columns), data), gguf.dequantize(data, ggml_type(dtype))


def awkward_values(columns=512):
    """Rows of ordinary values at several scales, and rows that encoders trip on."""
    random = np.random.default_rng(8)
    rows = random.standard_normal((40, columns)) * 10.0 ** random.integers(-3, 3, (40, 1))
    rows[0], rows[1], rows[2] = 0, 1.5, -1.5
    rows[3], rows[4] = np.abs(rows[3]), -np.abs(rows[4])
    rows[5, ::32], rows[6, 1:] = 1000, 0
    rows[7] = np.resize([-3, 3], columns)
    rows[8] = np.resize(np.arange(-15, 17) / 2, columns)
    return rows.astype(np.float32)
