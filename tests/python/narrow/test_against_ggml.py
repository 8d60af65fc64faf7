"""What only ggml itself can judge. Its library comes with llama.cpp."""

import ctypes
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
from narrow.blocks import SEARCHED, awkward_values, decoded, encoded
from wire import decode, raw

pytestmark = pytest.mark.verify


@pytest.fixture(scope="module")
def ggml():
    """Calls one of its functions that take a source, a target and a count of elements."""
    program = pathlib.Path(shutil.which("llama-quantize"))
    library = ctypes.CDLL(program.parents[1] / "lib/libggml-base.so")

    def call(name, source, target, count):
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, target))
        getattr(library, name.replace("_k", "_K"))(*pointers, ctypes.c_int64(count))
        return target

    return call


@pytest.mark.parametrize("dtype", ["q8_1", "q8_k"])
def test_the_bytes_are_ggmls(callers, ggml, dtype):
    values = awkward_values()
    for caller in callers:
        got = decode(encoded(caller, values, dtype))
        wanted = ggml(f"quantize_row_{dtype}_ref", values, np.zeros_like(got), values.size)
        np.testing.assert_array_equal(got, wanted)


def test_q8_k_decodes_as_in_ggml(callers, ggml):
    data = np.random.default_rng(0).integers(0, 256, (500, 292), np.uint8)
    wanted = ggml("dequantize_row_q8_k", data, np.empty((500, 256), np.float32), 500 * 256)
    for caller in callers:
        np.testing.assert_array_equal(decoded(caller, raw("q8_k", (500, 256), data)), wanted)


def test_q8_1_decodes_as_ggml_decodes_the_same_block_without_its_sum(callers, ggml):
    # ggml has no decoder for q8_1.
    data = np.random.default_rng(0).integers(0, 256, (500, 36), np.uint8)
    bare = np.ascontiguousarray(np.delete(data, [2, 3], axis=1))
    wanted = ggml("dequantize_row_q8_0", bare, np.empty((500, 32), np.float32), 500 * 32)
    for caller in callers:
        np.testing.assert_array_equal(decoded(caller, raw("q8_1", (500, 32), data)), wanted)


@pytest.mark.parametrize("dtype", SEARCHED)
def test_the_error_on_real_weights_is_within_5_percent_of_ggmls(caller, ggml, dtype):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    ratios = []
    for weight in safetensors.numpy.load_file(path).values():
        if weight.size < 100_000:
            continue
        values = weight.reshape(-1, 256)[:4096]
        ours = decode(encoded(caller, values, dtype))
        theirs = ggml(f"quantize_row_{dtype}_ref", values, np.zeros_like(ours), values.size)
        both = (
            ggml(f"dequantize_row_{dtype}", each, np.empty_like(values), values.size)
            for each in (ours, theirs)
        )
        ratios.append(np.divide(*(np.linalg.norm(each - values) for each in both)))
    print(
        f"{dtype}: {min(ratios):.3f} to {max(ratios):.3f} of ggml's error on {len(ratios)} matrices"
    )
    assert max(ratios) <= 1.05
